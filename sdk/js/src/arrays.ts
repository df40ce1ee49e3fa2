// The raw buffers of a column as JavaScript values, and back. Nothing is rounded or cut.
import { type DataType, type Field, Reject, isBinary, isInteger, isText } from "./types";

export interface Buffers {
  validity: Uint8Array;
  offsets: Uint32Array;
  values: Uint8Array;
}

/** A value that is ready for `encode`. */
export type Cell = Uint8Array | bigint | number | boolean | null;

const DAY = 86_400_000_000n;
const ZERO_TIMESTAMP = -(2n ** 63n);
const WIDTHS: Record<string, number> = { year: 2, float: 4, date: 4 };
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

/** Gives the value of one row. */
export function reader(
  array: Buffers,
  type: DataType,
  field: Field<unknown>,
): (row: number) => unknown {
  const { validity, offsets, values } = array;
  const view = new DataView(values.buffer, values.byteOffset, values.byteLength);
  const width = widthOf(type);
  const isSigned = type.tag === "integer" ? type.val.signed : !isInteger(type);
  const whole = (row: number): bigint => {
    let number = 0n;
    for (let at = (row + 1) * width, step = Math.min(width, 8); at > row * width; at -= step) {
      const part =
        step === 8
          ? view.getBigUint64(at - 8, true)
          : step === 4
            ? view.getUint32(at - 4, true)
            : step === 2
              ? view.getUint16(at - 2, true)
              : view.getUint8(at - 1);
      number = (number << 64n) | BigInt(part);
    }
    return isSigned ? BigInt.asIntN(width * 8, number) : number;
  };
  const read = (): ((row: number) => unknown) => {
    if (isText(type))
      return (row) => decoder.decode(values.subarray(offsets[row], offsets[row + 1]));
    if (isBinary(type)) return (row) => values.slice(offsets[row], offsets[row + 1]);
    if (type.tag === "boolean") return (row) => bit(values, row);
    if (type.tag === "float") return (row) => view.getFloat32(row * 4, true);
    if (type.tag === "double") return (row) => view.getFloat64(row * 8, true);
    if (field.form === "string") return (row) => toText(whole(row), type);
    return field.form === "number" ? (row) => Number(whole(row)) : whole;
  };
  const value = read();
  return validity.length ? (row) => (bit(validity, row) ? value(row) : null) : value;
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

function parse(text: string, type: DataType): Cell | undefined {
  if (type.tag === "decimal") return parseDecimal(text, type.val.precision, type.val.scale);
  if (type.tag === "time") return parseClock(text, type.val);
  if (!isText(type)) return parseDate(text, type);
  const most = type.tag === "text" ? type.val.size.val : Infinity;
  const fits = text.length <= most || [...text].length <= most;
  return fits && text.isWellFormed() ? encoder.encode(text) : undefined;
}

/** Checks one value of a written column, and rejects its row if the type cannot hold it. */
export function toCell(value: unknown, name: string, field: Field<unknown>): Cell {
  if (value === null && field.isNullable) return null;
  // The host's arrays come from another realm, which `instanceof` does not see across.
  const isBytes = Object.prototype.toString.call(value) === "[object Uint8Array]";
  const form = isBytes ? "bytes" : value === null ? "null" : typeof value;
  if (form !== field.form) throw new TypeError(`\`${name}\` is ${form}, not ${field.form}`);
  const type = field.dataType;
  let cell = typeof value === "string" ? parse(value, type) : (value as Cell);
  if (type.tag === "integer") {
    const whole =
      form === "bigint" || Number.isInteger(value) ? BigInt(value as number) : undefined;
    const wrap = type.val.signed ? BigInt.asIntN : BigInt.asUintN;
    cell = whole !== undefined && wrap(type.val.bits, whole) === whole ? whole : undefined;
  }
  if (cell === undefined) {
    throw new Reject(
      `\`${name}\` would be ${String(value).slice(0, 60)}, which its type cannot hold`,
    );
  }
  return cell;
}

function packBits(flags: boolean[]): Uint8Array {
  const bits = new Uint8Array(Math.ceil(flags.length / 8));
  flags.forEach((flag, row) => (bits[row >> 3] |= Number(flag) << (row & 7)));
  return bits;
}

export function encode(cells: Cell[], type: DataType): Buffers {
  const validity = packBits(cells.includes(null) ? cells.map((cell) => cell !== null) : []);
  if (isText(type) || isBinary(type)) {
    const parts = cells as (Uint8Array | null)[];
    const offsets = new Uint32Array(cells.length + 1);
    parts.forEach((part, row) => (offsets[row + 1] = offsets[row] + (part?.length ?? 0)));
    const values = new Uint8Array(offsets[cells.length]);
    parts.forEach((part, row) => part && values.set(part, offsets[row]));
    return { validity, offsets, values };
  }
  const offsets = new Uint32Array();
  if (type.tag === "boolean") return { validity, offsets, values: packBits(cells.map(Boolean)) };
  const width = widthOf(type);
  const view = new DataView(new ArrayBuffer(cells.length * width));
  cells.forEach((cell, row) => {
    if (typeof cell === "number") {
      view[width === 4 ? "setFloat32" : "setFloat64"](row * width, cell, true);
    } else if (typeof cell === "bigint" && width === 4) {
      view.setInt32(row * 4, Number(cell), true);
    } else if (typeof cell === "bigint") {
      for (let at = 0; at < width; at += 8) {
        view.setBigInt64(row * width + at, cell >> BigInt(at * 8), true);
      }
    }
  });
  return { validity, offsets, values: new Uint8Array(view.buffer) };
}
