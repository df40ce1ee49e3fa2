// Columns as an author declares them, and as the WIT gives them.

export type Size = { tag: "fixed" | "varying" | "large"; val: number };

export type DataType =
  | { tag: "boolean" | "year" | "float" | "double" | "date" | "json" }
  | { tag: "enumeration" | "set" | "geometry" }
  | { tag: "bit" | "datetime" | "timestamp" | "time" | "vector"; val: number }
  | { tag: "integer"; val: { bits: number; signed: boolean } }
  | { tag: "decimal"; val: { precision: number; scale: number } }
  | { tag: "text"; val: { size: Size } }
  | { tag: "binary"; val: Size };

export interface Column {
  name: string;
  dataType: DataType;
  nullable: boolean;
  comment: string;
}

/** What a value is in JavaScript. Decimals, dates and times are strings, as MySQL writes them. */
type Form = "boolean" | "number" | "bigint" | "string" | "bytes";

/** Reads every column whose values it holds, and writes a column of just its type. */
export class Field<T> {
  declare readonly value: T;

  constructor(
    readonly dataType: DataType,
    readonly form: Form,
    readonly isNullable = false,
  ) {}

  nullable(): Field<T | null> {
    return new Field(this.dataType, this.form, true);
  }

  holds(type: DataType): boolean {
    const declared = this.dataType.tag;
    const bits = type.tag === "integer" ? type.val.bits : type.tag === "bit" ? type.val : 16;
    if (declared === "integer") {
      return isInteger(type) && (this.form === "bigint" || bits <= 32);
    }
    if (declared === "float" || declared === "double")
      return type.tag === "float" || type.tag === "double";
    if (declared === "text") return isText(type);
    if (declared === "binary") return isBinary(type);
    return declared === type.tag;
  }
}

export const isInteger = (type: DataType): boolean => ["integer", "bit", "year"].includes(type.tag);
export const isBinary = (type: DataType): boolean =>
  ["binary", "geometry", "vector"].includes(type.tag);
export const isText = (type: DataType): boolean =>
  ["text", "enumeration", "set", "json"].includes(type.tag);

const LONGEST: Size = { tag: "large", val: 0xffff_ffff };
const integer = (bits: number, signed: boolean): DataType => ({
  tag: "integer",
  val: { bits, signed },
});
const string = (type: DataType): Field<string> => new Field(type, "string");

/** The types of columns. Add `.nullable()` where there may be NULL. */
export const sql = {
  boolean: new Field<boolean>({ tag: "boolean" }, "boolean"),
  /** Reads integers of up to 32 bits, and YEAR. */
  int: new Field<number>(integer(32, true), "number"),
  /** Reads every integer type, BIT and YEAR. */
  bigint: new Field<bigint>(integer(64, true), "bigint"),
  bigintUnsigned: new Field<bigint>(integer(64, false), "bigint"),
  float: new Field<number>({ tag: "float" }, "number"),
  double: new Field<number>({ tag: "double" }, "number"),
  decimal: (precision = 65, scale = 30): Field<string> =>
    string({ tag: "decimal", val: { precision, scale } }),
  /** Reads text, ENUM, SET and JSON. */
  text: string({ tag: "text", val: { size: LONGEST } }),
  varchar: (length: number): Field<string> =>
    string({ tag: "text", val: { size: { tag: "varying", val: length } } }),
  json: string({ tag: "json" }),
  /** Reads binary columns, geometry and vectors. */
  blob: new Field<Uint8Array>({ tag: "binary", val: LONGEST }, "bytes"),
  date: string({ tag: "date" }),
  datetime: (places = 6): Field<string> => string({ tag: "datetime", val: places }),
  /** In UTC. */
  timestamp: (places = 6): Field<string> => string({ tag: "timestamp", val: places }),
  time: (places = 6): Field<string> => string({ tag: "time", val: places }),
};

/** Refuses the row at hand. Any other exception does too, and shows its stack. */
export class Reject implements Error {
  readonly name = "Reject";

  constructor(readonly message = "") {}
}
// It is an `Error` without that one's constructor, which takes long to record a stack.
Object.setPrototypeOf(Reject.prototype, Error.prototype);

/** Says all that there is to say, so it is shown without its name or a stack. */
export class Mistake extends Error {}
