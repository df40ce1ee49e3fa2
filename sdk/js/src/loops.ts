// The loop that calls the author's function for each row. It is generated for each plan, since in
// this interpreter one more call a row costs as much as a small function's own work.
import { Mistake } from "./types";

export type Fail = (row: number, error: unknown) => void;

/** `parents` has each output row's input row, unless that is the same. */
export type Made = { columns: unknown[][]; parents?: number[] };

export type Loop = (size: number, columns: unknown[][], fail: Fail) => Made;

/** One of the author's functions, and what it works on. */
export interface Call {
  guest: object;
  method: string;
  config: unknown;
  reads: string[];
  /** The fields of what it returns. Without them, it returns the value itself. */
  writes?: string[];
}

const quoted = (name: string): string => JSON.stringify(name);

export function rowLoop({ guest, method, config, reads, writes }: Call, expands: boolean): Loop {
  const fields = reads.map((name, index) => `${quoted(name)}: input${index}[row]`);
  const call = `guest[${quoted(method)}]({ ${fields.join(", ")} }, config)`;
  const cells = writes?.map((name) => `made[${quoted(name)}]`) ?? ["made"];
  const each = (line: (index: number, cell: string) => string): string =>
    cells.map((cell, index) => line(index, cell)).join(" ");
  // All cells are read first, so that the columns stay of one length if one cannot be read.
  const body = expands
    ? `for (const made of ${call} ?? []) {
         ${each((index, cell) => `const cell${index} = ${cell};`)}
         ${each((index) => `output${index}.push(cell${index});`)}
         parents.push(row);
       }`
    : `const made = ${call}; ${each((index, cell) => `output${index}[row] = ${cell};`)}`;
  const source = `
    const [${reads.map((_, index) => `input${index}`).join(", ")}] = columns;
    const parents = ${expands ? "[]" : "undefined"};
    ${each((index) => `const output${index} = ${expands ? "[]" : "new Array(size).fill(null)"};`)}
    for (let row = 0; row < size; row++) {
      try { ${body} } catch (error) { fail(row, error); }
    }
    return { columns: [${each((index) => `output${index},`)}], parents };`;
  const loop = new Function("guest", "config", "size", "columns", "fail", source);
  return loop.bind(undefined, guest, config) as Loop;
}

export function columnLoop({ guest, method, config, reads, writes }: Call): Loop {
  if (!reads.length) throw new Mistake(`\`${method}\` needs a column to read`);
  const methods = guest as Record<string, (...given: unknown[]) => Record<string, unknown>>;
  return (size, inputs, fail) => {
    let columns: unknown[];
    try {
      const named = Object.fromEntries(reads.map((name, index) => [name, inputs[index]]));
      const made = methods[method](named, config);
      columns = writes?.map((name) => made[name]) ?? [made];
    } catch (error) {
      // The host looks for the row at fault by halving the batch.
      if (size !== 1) throw error;
      fail(0, error);
      columns = (writes ?? [""]).map(() => [null]);
    }
    if (!columns.every((column) => Array.isArray(column) && column.length === size)) {
      throw new Mistake(`\`${method}\` must give arrays of ${size} values, one for each row`);
    }
    return { columns: columns as unknown[][] };
  };
}
