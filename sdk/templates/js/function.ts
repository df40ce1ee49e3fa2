// A function for expressions: the domain of an e-mail address. Plain JavaScript goes into guest.js.
import { Reject, scalar, sql } from "millrace";

export default scalar({
  // The arguments, in their order.
  reads: { email: sql.text.nullable() },
  returns: sql.varchar(255).nullable(),
  call({ email }) {
    if (email === null) return null;
    if (!email.includes("@")) throw new Reject("the address has no @");
    return email.slice(email.lastIndexOf("@") + 1).toLowerCase();
  },
});
