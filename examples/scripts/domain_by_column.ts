// Adds the column `domain` to a table that has `email`, with one call for each batch.
import { Reject, sql, transform } from "millrace";

const NO_SIGN = new Reject("the address has no @");

export default transform({
  reads: { email: sql.text.nullable() },
  writes: { domain: sql.varchar(255).nullable() },
  mapColumns({ email: emails }) {
    const domain = new Array<string | Reject | null>(emails.length).fill(null);
    for (let row = 0; row < emails.length; row++) {
      const email = emails[row];
      if (email === null) continue;
      const sign = email.lastIndexOf("@");
      domain[row] = sign < 0 ? NO_SIGN : email.substring(sign + 1).toLowerCase();
    }
    return { domain };
  },
});
