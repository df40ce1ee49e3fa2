// Reads and rewrites a column of each type, twice. `act` makes it do something else.
import { host, sql, transform } from "millrace";

const every = {
  id: sql.int,
  small: sql.int.nullable(),
  big: sql.bigintUnsigned.nullable(),
  single: sql.float.nullable(),
  wide: sql.double.nullable(),
  price: sql.decimal(10, 2).nullable(),
  huge: sql.decimal().nullable(),
  words: sql.varchar(5).nullable(),
  doc: sql.json.nullable(),
  raw: sql.blob.nullable(),
  day: sql.date.nullable(),
  moment: sql.datetime().nullable(),
  instant: sql.timestamp(3).nullable(),
  span: sql.time().nullable(),
};

export default transform({
  config: { act: "" },
  reads: every,
  writes: every,
  flatMap(row, { act }) {
    if (act === "speaks") {
      console.log("printed", Date.now());
      host.log("warn", new TextDecoder().decode(host.readFile("notes")));
    }
    if (act === "throws") throw new RangeError("out of cheese");
    return [act === "rounds" ? { ...row, price: "0.001" } : row, { ...row, id: -row.id }];
  },
});
