// Adds the column `domain` to a table that has `email`. Plain JavaScript goes into guest.js.
import { Reject, sql, transform } from "millrace";

export default transform({
  config: { lowercase: true },
  reads: { email: sql.text.nullable() },
  // All other columns pass through.
  writes: { domain: sql.varchar(255).nullable() },
  map({ email }, config) {
    if (email === null) return { domain: null };
    if (!email.includes("@")) throw new Reject("the address has no @");
    const domain = email.slice(email.lastIndexOf("@") + 1);
    return { domain: config.lowercase ? domain.toLowerCase() : domain };
  },
});
