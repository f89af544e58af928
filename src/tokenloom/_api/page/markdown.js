// Markdown, built from elements and text nodes alone: HTML stays text, and no image is ever loaded.
// Every piece of text keeps its place in the source, so that it can be shaded by its tokens.

const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]#>])/,
    /(?<ticks>`{1,3})(?!`)(?<code>.{1,2000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<url>\bhttps?:\/\/[^\s<>()]*[^\s<>().,;:!?'"*_])/,
    /(?<double>\*\*|~~|(?<!\w)__)(?=\S)(?<strong>.{1,2000}?)(?<=\S)\k<double>(?![*_])/,
    /(?<![\w*])(?<single>[*_])(?=[^\s*_])(?<emphasis>.{1,2000}?)(?<=[^\s*])\k<single>(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "gd",
);
const DEEPEST = 8;

const cut = ({ text, at }, start, end) => ({ text: text.slice(start, end), at: at + Math.min(start, text.length) });
const indentOf = (line) => line.text.search(/\S|$/);
const isBlank = (line) => !line.text.trim();

function linesOf(source) {
  let at = 0;
  return source.split("\n").map((text) => ({ text, at: (at += text.length + 1) - text.length - 1 }));
}

/** Each block is its place in the source, and a function that builds its element. `leaf` turns a piece into nodes. */
function blocksOf(lines, leaf, depth = 0) {
  const blocks = [];
  const inner = (some) => blocksOf(some, leaf, depth + 1).map((block) => block.build());
  const joined = (some, nodesOf) => some.flatMap((line, index) => [...(index ? ["\n"] : []), ...nodesOf(line)]);
  const isTable = (at) => lines[at].text.includes("|") && TABLE_RULE.test(lines[at + 1]?.text ?? "");
  for (let start = 0, end; start < lines.length; start = end) {
    const first = lines[start];
    const until = (stops, from = start + 1) => {
      end = from;
      while (end < lines.length && !stops(lines[end], end)) end += 1;
      return lines.slice(start, end);
    };
    let match, build;
    end = start + 1;
    if (isBlank(first)) continue;
    if ((match = FENCE.exec(first.text))) {
      const closes = ({ text }) => text.trim().startsWith(match[2]) && /^[`~]+$/.test(text.trim());
      const code = until(closes).slice(1).map((line) => cut(line, Math.min(match[1].length, indentOf(line))));
      end = Math.min(end + 1, lines.length);
      build = () => codeBlock(joined(code, leaf));
    } else if ((match = HEADING.exec(first.text))) {
      build = () => element(match[1].length < 3 ? "h3" : "h4", "", ...inline(cut(first, match[0].length), leaf));
    } else if (RULE.test(first.text)) {
      build = () => element("hr", "");
    } else if (depth < DEEPEST && QUOTE.test(first.text)) {
      const quoted = until(({ text }) => !QUOTE.test(text)).map((line) => cut(line, QUOTE.exec(line.text)[0].length));
      build = () => element("blockquote", "", ...inner(quoted));
    } else if (depth < DEEPEST && (match = ITEM.exec(first.text))) {
      const isItem = (line) => indentOf(line) < indentOf(first) + 2 && ITEM.test(line.text);
      const belongs = (line) => (isItem(line) ? !ITEM.exec(line.text)[1] === !match[1] : indentOf(line) >= 2);
      const items = [];
      let width;
      for (const line of until((each) => !isBlank(each) && !belongs(each))) {
        if (isItem(line)) items.push([cut(line, (width = ITEM.exec(line.text)[0].length))]);
        else items.at(-1).push(cut(line, Math.min(width, indentOf(line))));
      }
      build = () => {
        const list = element(match[1] ? "ol" : "ul", "", ...items.map((item) => element("li", "", ...inner(item))));
        return Object.assign(list, match[1] ? { start: Number(match[1]) } : {});
      };
    } else if (isTable(start)) {
      const [head, , ...rows] = until(({ text }) => !text.includes("|"), start + 2);
      const row = (line, tag) => element("tr", "", ...cellsOf(line).map((cell) => element(tag, "", ...inline(cell, leaf))));
      build = () => element("table", "", row(head, "th"), ...rows.map((line) => row(line, "td")));
    } else {
      const beginsBlock = ({ text }) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(text));
      const own = until((line, at) => isBlank(line) || beginsBlock(line) || isTable(at));
      build = () => element("p", "", ...joined(own, (line) => inline(line, leaf)));
    }
    blocks.push({ start: first.at, end: lines[end - 1].at + lines[end - 1].text.length, build });
  }
  return blocks;
}

function cellsOf(line) {
  const cells = [...line.text.matchAll(/(?:^\s*\||\||^)((?:\\.|[^|\\])*)/dg)].map((cell) => cut(line, ...cell.indices[1]));
  return isBlank(cells.at(-1)) ? cells.slice(0, -1) : cells;
}

function codeBlock(nodes) {
  const code = element("code", "", ...nodes);
  const block = element("div", "code", element("pre", "", code));
  if (navigator.clipboard) {
    const copy = button("", () => navigator.clipboard.writeText(code.textContent).then(() => (copy.ariaLabel = "Copied"), () => {}));
    copy.ariaLabel = "Copy";
    block.append(copy);
  }
  return block;
}

function link(href, nodes) {
  return Object.assign(element("a", "", ...nodes), { href, target: "_blank", rel: "noopener noreferrer" });
}

function inline(line, leaf, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth < DEEPEST ? line.text.matchAll(INLINE) : []) {
    const { escaped, code, href, url, double, label } = match.groups;
    const part = (name) => cut(line, ...match.indices.groups[name]);
    const nested = (name) => inline(part(name), leaf, depth + 1);
    nodes.push(...leaf(cut(line, at, match.index)));
    if (escaped) nodes.push(...leaf(part("escaped")));
    else if (code) nodes.push(element("code", "", ...leaf(part("code"))));
    else if (href) nodes.push(link(href, leaf(part(label ? "label" : "href"))));
    else if (url) nodes.push(link(url, leaf(part("url"))));
    else if (double) nodes.push(element(double === "~~" ? "del" : "strong", "", ...nested("strong")));
    else nodes.push(element("em", "", ...nested("emphasis")));
    at = match.index + match[0].length;
  }
  return [...nodes, ...leaf(cut(line, at))];
}
