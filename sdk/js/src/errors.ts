// Exceptions as messages for the host, with their stacks in the form that the WIT describes.
import { Mistake, Reject } from "./types";

/** The build puts this on a line of its own before the bundle: its source map, in base64. */
declare const millraceSourceMap: string | undefined;

const DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
const FRAME = /^(.*)@.*\bbundle\.js:(\d+):(\d+)$/;
const MOST_FRAMES = 20;

/** A column of the bundle from which on the code comes from this source and line. */
type Segment = [column: number, source: string, line: number];

/** For each line of the bundle. */
let segments: Segment[][] | undefined;

/** The numbers of one segment, which are in the base64 VLQ of ECMA-426. */
function numbers(text: string): number[] {
  const found = [];
  for (let at = 0, value = 0, shift = 0; at < text.length; at++) {
    const digit = DIGITS.indexOf(text[at]);
    value |= (digit & 31) << shift;
    shift += 5;
    if (digit < 32) {
      found.push(value & 1 ? -(value >>> 1) : value >>> 1);
      value = shift = 0;
    }
  }
  return found;
}

function readSourceMap(encoded: string): Segment[][] {
  const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  const map = JSON.parse(new TextDecoder().decode(bytes)) as {
    sources: string[];
    mappings: string;
  };
  let [source, line] = [0, 1];
  return map.mappings.split(";").map((mapped) => {
    const found: Segment[] = [];
    let column = 1;
    for (const steps of mapped.split(",").map(numbers)) {
      column += steps[0] ?? 0;
      if (steps.length < 4) continue;
      source += steps[1];
      line += steps[2];
      found.push([column, map.sources[source], line]);
    }
    return found;
  });
}

/** The frames that are the author's or a library's, each as `file:line in function`. */
function frames(stack: string): string[] {
  if (typeof millraceSourceMap !== "string") return [];
  const lines = (segments ??= readSourceMap(millraceSourceMap));
  const found = stack.split("\n").flatMap((frame) => {
    const [, name, line, column] = FRAME.exec(frame) ?? [];
    const segment = lines[Number(line) - 2]?.findLast(([start]) => start <= Number(column));
    if (!segment || segment[1].includes("millrace-sdk/")) return [];
    const file = segment[1].replace(/^.*node_modules\//, "");
    return [`${file}:${segment[2]}${name ? ` in ${name}` : ""}`];
  });
  // The author's own lines are the outermost, and must show however deep a library goes.
  found.splice(MOST_FRAMES / 2, Math.max(found.length - MOST_FRAMES, 0));
  return found;
}

/** `blamed` stands for the stack if the exception has passed through none of the author's lines. */
export function describe(error: unknown, blamed?: string): string {
  if (error instanceof Reject || error instanceof Mistake)
    return String(error.message).toWellFormed();
  const { payload, stack } = Object(error) as { payload?: unknown; stack?: unknown };
  const found = typeof stack === "string" ? frames(stack) : [];
  const lines = found.length || !blamed ? found : [blamed];
  return [String(payload ?? error), ...lines].join("\n    at ").toWellFormed();
}

/** The bindings take a thrown string for a function's own error. */
export function reported<T>(work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw describe(error);
  }
}
