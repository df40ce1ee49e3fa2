// Writes `phone` in its international form, and adds its `country`. Needs `libphonenumber-js`.
import { type CountryCode, parsePhoneNumberWithError } from "libphonenumber-js";
import { Reject, sql, transform } from "millrace";

export default transform({
  // Where a number without a country code is from.
  config: { region: "US" },
  reads: { phone: sql.text.nullable() },
  writes: { phone: sql.varchar(20).nullable(), country: sql.varchar(3).nullable() },
  map({ phone }, { region }) {
    if (phone === null) return { phone, country: null };
    const number = parsePhoneNumberWithError(phone, region as CountryCode);
    if (!number.isValid()) throw new Reject("no such phone number can exist");
    return { phone: number.number, country: number.country ?? null };
  },
});
