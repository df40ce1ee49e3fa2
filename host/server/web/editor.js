// CodeMirror for a pipeline's text.
import { complete, explain } from "./completion.js";
import * as library from "./vendor.js";
import { EditorState, EditorView, html, useLayoutEffect, useRef } from "./vendor.js";

const THEME = EditorView.theme({
  "&": { minHeight: "260px", maxHeight: "62vh", outline: "none !important" },
  ".cm-scroller": { flex: "1", font: "13px/21px var(--mono)" },
  ".cm-content": { padding: "10px 0", caretColor: "var(--text)" },
  ".cm-gutters": {
    border: "0",
    padding: "0 6px",
    background: "var(--card)",
    color: "var(--faint)",
  },
  ".tok-propertyName": { color: "var(--accent)" },
  ".tok-string": { color: "var(--good)" },
  ".tok-comment": { color: "var(--faint)" },
  ".cm-tooltip": {
    border: "1px solid var(--rule)",
    borderRadius: "6px",
    background: "var(--card)",
  },
  ".cm-tooltip-section, .cm-tooltip.cm-completionInfo": {
    maxWidth: "380px",
    padding: "6px 10px",
    whiteSpace: "normal",
  },
  ".cm-tooltip-autocomplete ul li[aria-selected]": {
    background: "var(--accent)",
    color: "var(--card)",
  },
  // CodeMirror's own underline is an image in a `data:` address, which the content security policy refuses.
  ".cm-lintRange-error": {
    backgroundImage: "none",
    textDecoration: "underline wavy var(--bad)",
    textUnderlineOffset: "4px",
  },
  ".cm-line:has(.cm-lintRange-error)": {
    background: "color-mix(in srgb, var(--bad) 10%, transparent)",
  },
});

/** @param {object} props
 * @param {string} props.text
 * @param {(text: string) => void} props.onChange
 * @param {Problem} [props.problem] It is marked at its line.
 * @param {import("./completion.js").Vocabulary} props.vocabulary
 * @param {boolean} props.isReadOnly */
export function Editor(props) {
  const { text, problem, isReadOnly } = props;
  const host = useRef(/** @type {HTMLElement | null} */ (null));
  const view = useRef(/** @type {EditorView | null} */ (null));
  const latest = useRef(props);
  latest.current = props;

  useLayoutEffect(() => {
    // Only in a shadow root does CodeMirror style itself in a way that the content security policy allows.
    const root = host.current?.attachShadow({ mode: "open" });
    const extensions = [
      THEME,
      library.lineNumbers(),
      library.history(),
      library.yaml(),
      library.syntaxHighlighting(library.classHighlighter),
      library.keymap.of([...library.defaultKeymap, ...library.historyKeymap]),
      library.autocompletion({
        icons: false,
        override: [(context) => complete(context, latest.current.vocabulary)],
      }),
      library.hoverTooltip((view, place) =>
        explain(view.state.doc, place, latest.current.vocabulary),
      ),
      EditorState.readOnly.of(isReadOnly),
      EditorView.contentAttributes.of({ "aria-label": "Pipeline" }),
      EditorView.updateListener.of(({ transactions, state }) => {
        const isTyped = transactions.some(
          (change) => change.docChanged && !change.isUserEvent("load"),
        );
        if (isTyped) latest.current.onChange(state.doc.toString());
      }),
    ];
    view.current = new EditorView({ doc: text, extensions, parent: root, root });
    return () => view.current?.destroy();
  }, []);

  useLayoutEffect(() => {
    const editor = /** @type {EditorView} */ (view.current);
    const { doc } = editor.state;
    if (!doc.eq(editor.state.toText(text))) {
      editor.dispatch({ changes: { from: 0, to: doc.length, insert: text }, userEvent: "load" });
    }
    const line =
      problem?.line && editor.state.doc.line(Math.min(problem.line, editor.state.doc.lines));
    const marks = line ? [{ from: line.from, to: line.to, message: problem.message }] : [];
    editor.dispatch(
      library.setDiagnostics(
        editor.state,
        marks.map((mark) => ({ ...mark, severity: "error" })),
      ),
    );
  }, [text, problem]);

  return html`<div class="editor" ref=${host} />`;
}
