// Sends people to one of two tables, by their `email`. Plain JavaScript goes into guest.js.
import { router, sql } from "millrace";

const STAFF = "crm.staff";
const CUSTOMERS = "crm.customers";

export default router({
  config: { domain: "example.com" },
  reads: { email: sql.text.nullable() },
  tables: () => [STAFF, CUSTOMERS],
  route: ({ email }, config) =>
    email?.toLowerCase().endsWith(`@${config.domain}`) ? STAFF : CUSTOMERS,
});
