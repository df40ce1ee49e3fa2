// The raw buffers of a column as JavaScript values, and back. Nothing is rounded or cut.
import { type DataType, type Field, Reject, isBinary, isInteger, isText } from "./types";

export interface Buffers {
  validity: Uint8Array;
  offsets: Uint32Array;
  values: Uint8Array;
}

/** A value that is ready for `encode`. */
type Cell = Uint8Array | string | bigint | number | boolean | null;

const DAY = 86_400_000_000n;
const ZERO_TIMESTAMP = -(2n ** 63n);
/** Between texts that have no offsets. */
const SEPARATOR = "\0";
const WIDTHS: Record<string, number> = { year: 2, float: 4, date: 4 };
const SIGNED = [Int8Array, Int16Array, Int32Array, BigInt64Array];
const UNSIGNED = [Uint8Array, Uint16Array, Uint32Array, BigUint64Array];
// By default, a decoder would drop U+FEFF at the start of a value.
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
const encoder = new TextEncoder();

const bit = (bits: Uint8Array, row: number): boolean => ((bits[row >> 3] >> (row & 7)) & 1) === 1;
const padded = (value: bigint, digits: number): string => String(value).padStart(digits, "0");

function widthOf(type: DataType): number {
  if (type.tag === "integer") return type.val.bits === 24 ? 4 : type.val.bits / 8;
  if (type.tag === "decimal") return type.val.precision <= 38 ? 16 : 32;
  return WIDTHS[type.tag] ?? 8;
}

function dateText(packed: bigint): string {
  return `${padded(packed / 10_000n, 4)}-${padded((packed / 100n) % 100n, 2)}-${padded(packed % 100n, 2)}`;
}

function clockText(micros: bigint, places: number): string {
  const seconds = micros / 1_000_000n;
  const parts = [seconds / 3600n, (seconds / 60n) % 60n, seconds % 60n];
  const fraction = places ? `.${padded(micros % 1_000_000n, 6).slice(0, places)}` : "";
  return parts.map((part) => padded(part, 2)).join(":") + fraction;
}

function toText(number: bigint, type: DataType): string {
  const [sign, size] = number < 0n ? ["-", -number] : ["", number];
  switch (type.tag) {
    case "decimal": {
      const digits = padded(size, type.val.scale + 1);
      const point = digits.length - type.val.scale;
      return sign + digits.slice(0, point) + (type.val.scale ? `.${digits.slice(point)}` : "");
    }
    case "time":
      return sign + clockText(size, type.val);
    case "datetime":
      return `${dateText(number / DAY)} ${clockText(number % DAY, type.val)}`;
    case "timestamp": {
      if (number === ZERO_TIMESTAMP) return `${dateText(0n)} ${clockText(0n, type.val)}`;
      const micros = ((number % DAY) + DAY) % DAY;
      const day = new Date(Number((number - micros) / 1000n)).toISOString().slice(0, 10);
      return `${day} ${clockText(micros, type.val)}`;
    }
    default:
      return dateText(number);
  }
}

/** A spread would take a step of the interpreter for each element. */
const plain = (numbers: ArrayLike<number | bigint>): (number | bigint)[] =>
  Array.prototype.slice.call(numbers);

/** Numbers of up to 32 bits are `number`, and wider ones `bigint`. */
function decodeNumbers(values: Uint8Array, type: DataType): (number | bigint)[] {
  // A copy, since a typed array must be aligned.
  const [{ buffer }, width] = [values.slice(), widthOf(type)];
  if (type.tag === "float") return plain(new Float32Array(buffer));
  if (type.tag === "double") return plain(new Float64Array(buffer));
  if (width <= 8) {
    const isSigned = type.tag === "integer" ? type.val.signed : !isInteger(type);
    return plain(new (isSigned ? SIGNED : UNSIGNED)[Math.log2(width)](buffer));
  }
  const [words, perValue] = [new BigUint64Array(buffer), width / 8];
  return Array.from({ length: words.length / perValue }, (_, row) => {
    let number = 0n;
    for (let word = perValue - 1; word >= 0; word--) {
      number = (number << 64n) | words[row * perValue + word];
    }
    return BigInt.asIntN(width * 8, number);
  });
}

export function decode(
  array: Buffers,
  type: DataType,
  field: Field<unknown>,
  rows: number,
): unknown[] {
  const { validity, offsets, values } = array;
  const each = (value: (row: number) => unknown): unknown[] =>
    Array.from({ length: rows }, (_, row) => value(row));
  let column: unknown[];
  if (isText(type) && !offsets.length) column = decoder.decode(values).split(SEPARATOR);
  else if (isText(type))
    column = each((row) => decoder.decode(values.subarray(offsets[row], offsets[row + 1])));
  else if (isBinary(type)) column = each((row) => values.slice(offsets[row], offsets[row + 1]));
  else if (type.tag === "boolean") column = each((row) => bit(values, row));
  else {
    const numbers = decodeNumbers(values, type);
    if (field.form === "string") {
      // What stands in the place of NULL may be no date.
      const isNull = (row: number): boolean => validity.length > 0 && !bit(validity, row);
      return each((row) => (isNull(row) ? null : toText(BigInt(numbers[row]), type)));
    }
    const convert = field.form === "bigint" ? BigInt : Number;
    column = typeof numbers[0] === field.form ? numbers : numbers.map((number) => convert(number));
  }
  for (let byte = 0; byte < validity.length; byte++) {
    if (validity[byte] === 0xff) continue;
    for (let row = byte * 8; row < Math.min(byte * 8 + 8, rows); row++) {
      if (!bit(validity, row)) column[row] = null;
    }
  }
  return column;
}

/** The digits after a point as exactly `places` of them; undefined if more are in use. */
function fraction(digits: string | undefined, places: number): string | undefined {
  const used = (digits ?? "").replace(/0+$/, "");
  return used.length <= places ? used.padEnd(places, "0") : undefined;
}

function parseClock(text: string, places: number): bigint | undefined {
  const found = /^(-?)(\d{1,3}):([0-5]\d):([0-5]\d)(?:\.(\d+))?$/.exec(text);
  const micros = fraction(found?.[5], places)?.padEnd(6, "0");
  if (!found || micros === undefined) return undefined;
  const seconds = BigInt(found[2]) * 3600n + BigInt(found[3]) * 60n + BigInt(found[4]);
  return (seconds * 1_000_000n + BigInt(micros)) * (found[1] ? -1n : 1n);
}

function parseDecimal(text: string, precision: number, scale: number): bigint | undefined {
  const found = /^(-?\d+)(?:\.(\d+))?$/.exec(text);
  const places = fraction(found?.[2], scale);
  if (!found || places === undefined) return undefined;
  const number = BigInt(found[1] + places);
  return (number < 0n ? -number : number) < 10n ** BigInt(precision) ? number : undefined;
}

function parseDate(text: string, type: DataType): bigint | undefined {
  const found = /^(\d{4}-(?:0\d|1[0-2])-(?:[0-2]\d|3[01]))(?:[ T](\d[\d:.]+)(Z?))?$/.exec(text);
  if (!found || (found[3] && type.tag !== "timestamp")) return undefined;
  const day = BigInt(found[1].replaceAll("-", ""));
  if (type.tag !== "datetime" && type.tag !== "timestamp") return found[2] ? undefined : day;
  const micros = parseClock(found[2] ?? "00:00:00", type.val);
  if (micros === undefined || micros >= DAY) return undefined;
  if (type.tag === "datetime") return day * DAY + micros;
  if (day + micros === 0n) return ZERO_TIMESTAMP;
  const midnight = new Date(found[1]);
  return midnight.toJSON()?.startsWith(found[1]) ? BigInt(+midnight) * 1000n + micros : undefined;
}

/** Gives the cell for a value of the field's form, or undefined if its type cannot hold it. */
function converter({ dataType: type, form }: Field<unknown>): (value: never) => Cell | undefined {
  if (type.tag === "decimal")
    return (text) => parseDecimal(text, type.val.precision, type.val.scale);
  if (type.tag === "time") return (text) => parseClock(text, type.val);
  if (isText(type)) {
    const most = mostCharacters(type);
    return (text: string) =>
      (text.length <= most || [...text].length <= most) && text.isWellFormed() ? text : undefined;
  }
  if (form === "string") return (text) => parseDate(text, type);
  if (type.tag === "float") {
    return (number: number) =>
      Number.isFinite(Math.fround(number)) === Number.isFinite(number) ? number : undefined;
  }
  if (type.tag !== "integer") return (value) => value;
  if (form === "number") return (number: number) => ((number | 0) === number ? number : undefined);
  const wrap = type.val.signed ? BigInt.asIntN : BigInt.asUintN;
  return (number: bigint) => (wrap(64, number) === number ? number : undefined);
}

const mostCharacters = (type: DataType): number =>
  type.tag === "text" ? type.val.size.val : Infinity;

/** Why a value has not become a cell. */
function misfit(value: unknown, form: string, name: string, field: Field<unknown>): Error {
  if (form !== field.form) return new TypeError(`\`${name}\` is ${form}, not ${field.form}`);
  return new Reject(
    `\`${name}\` would be ${String(value).slice(0, 60)}, which its type cannot hold`,
  );
}

function formOf(value: unknown): string {
  if (value === null) return "null";
  // The host's arrays come from another realm, which `instanceof` does not see across.
  return Object.prototype.toString.call(value) === "[object Uint8Array]" ? "bytes" : typeof value;
}

/** Encodes a column. `fail` is told of each value that the column cannot hold, which becomes NULL. */
export type Writer = (
  values: unknown[],
  fail: (index: number, why: Reject | (() => Error)) => void,
) => Buffers;

export function writer(name: string, field: Field<unknown>): Writer {
  const { dataType: type, form, isNullable } = field;
  const [convert, most] = [converter(field), isText(type) ? mostCharacters(type) : -1];
  return (values, fail) => {
    const count = values.length;
    const cells = values.slice() as Cell[];
    const validity = new Uint8Array(Math.ceil(count / 8)).fill(0xff);
    let hasNull = false;
    const check = (index: number): Cell => {
      const value = values[index];
      if (typeof value === "object" && value instanceof Reject) fail(index, value);
      else if (value !== null || !isNullable) {
        const given = typeof value === form ? form : formOf(value);
        const cell = given === form ? convert(value as never) : undefined;
        if (cell !== undefined) return (cells[index] = cell);
        fail(index, () => misfit(value, given, name, field));
      }
      validity[index >> 3] &= ~(1 << (index & 7));
      hasNull = true;
      return (cells[index] = null);
    };
    let buffers: Omit<Buffers, "validity"> | undefined;
    if (most >= 0) {
      // A short string needs no closer look, but for what can be asked of all at once.
      for (let index = 0; index < count; index++) {
        const value = values[index];
        if (typeof value !== "string" || value.length > most) check(index);
      }
      const joined = cells.join(SEPARATOR);
      if (count && joined.isWellFormed() && !cells.join("").includes(SEPARATOR)) {
        buffers = { offsets: new Uint32Array(), values: encoder.encode(joined) };
      }
    }
    if (!buffers) {
      for (let index = 0; index < count; index++) check(index);
      buffers = encode(cells, type);
    }
    return { ...buffers, validity: hasNull ? validity : new Uint8Array() };
  };
}

function encode(cells: Cell[], type: DataType): Omit<Buffers, "validity"> {
  if (isBinary(type) || isText(type)) {
    const parts = cells.map((cell) =>
      typeof cell === "string" ? encoder.encode(cell) : (cell as Uint8Array | null),
    );
    const offsets = new Uint32Array(cells.length + 1);
    parts.forEach((part, row) => (offsets[row + 1] = offsets[row] + (part?.length ?? 0)));
    const values = new Uint8Array(offsets[cells.length]);
    parts.forEach((part, row) => part && values.set(part, offsets[row]));
    return { offsets, values };
  }
  return { offsets: new Uint32Array(), values: new Uint8Array(encodeFixed(cells, type).buffer) };
}

/** A typed array of numbers takes null for zero. */
function encodeFixed(cells: Cell[], type: DataType): ArrayBufferView {
  const width = widthOf(type);
  if (type.tag === "boolean") {
    const bits = new Uint8Array(Math.ceil(cells.length / 8));
    cells.forEach((flag, row) => (bits[row >> 3] |= Number(flag) << (row & 7)));
    return bits;
  }
  if (type.tag === "float") return new Float32Array(cells as number[]);
  if (type.tag === "double") return new Float64Array(cells as number[]);
  if (type.tag === "date") return Int32Array.from(cells, Number);
  if (width === 4) return new Int32Array(cells as number[]);
  const [words, perValue] = [new BigInt64Array((cells.length * width) / 8), width / 8];
  for (let row = 0; row < cells.length; row++) {
    let rest = (cells[row] ?? 0n) as bigint;
    for (let word = 0; word < perValue; word++, rest >>= 64n) words[row * perValue + word] = rest;
  }
  return words;
}
