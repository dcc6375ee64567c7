// The Markdown that models write, as DOM nodes. No string is ever parsed as HTML, and no image is loaded.

const MAX_DEPTH = 6;
const FENCE = /^\s*(`{3,}|~{3,})/;
const ITEM = /^( {0,12})([-*+]|\d{1,9}[.)]) +/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^\s*(-{3,}|\*{3,})\s*$/;
const TABLE_RULE = /^[\s|:]*-[\s|:-]*$/;
const INLINE =
  /`([^`]{1,2000})`|\*\*(\S.{0,1000}?)\*\*|(?<![\w*])\*([^\s*][^*]{0,1000})(?<!\s)\*(?!\w)|!?\[([^[\]]{1,500})\]\(([^\s()]{1,2000})\)/g;

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

export function link(url, ...children) {
  if (!/^https?:\/\//i.test(url)) return element("span", {}, ...children);
  return element("a", { href: url, title: url, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

export const markdown = (text) => blocks(text.split("\n"), 0);

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const take = (goesOn) => {
    const start = at;
    while (at < lines.length && goesOn(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isTable = () => lines[at].includes("|") && lines[at + 1]?.includes("|") && TABLE_RULE.test(lines[at + 1]);
  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = line.match(FENCE))) {
      at++;
      const code = take((each) => !each.trim().startsWith(found[1]));
      nodes.push(element("pre", {}, element("code", {}, code.join("\n"))));
      at++;
    } else if ((found = line.match(HEADING))) {
      nodes.push(element(`h${Math.min(found[1].length + 1, 6)}`, {}, inline(found[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (line.startsWith(">")) {
      const quoted = take((each) => each.startsWith(">")).map((each) => each.replace(/^> ?/, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = line.match(ITEM))) {
      const tag = /\d/.test(found[2]) ? "OL" : "UL";
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag, tag === "OL" ? { start: parseInt(found[2]) } : {}));
      at++;
      const inside = take((each) => !each.trim() || each.search(/\S/) > found[1].length + 1);
      const own = inside.map((each) => each.slice(Math.min(Math.max(each.search(/\S/), 0), found[0].length)));
      nodes.at(-1).append(element("li", {}, blocks([line.slice(found[0].length), ...own], depth + 1)));
    } else if (isTable()) {
      const [head, , ...body] = take((each) => each.includes("|"));
      nodes.push(element("table", {}, row(head, "th"), body.map((each) => row(each, "td"))));
    } else {
      at++;
      const more = take((each) => each.trim() && ![FENCE, ITEM, HEADING, RULE, /^>/].some((p) => p.test(each)) && !isTable());
      nodes.push(element("p", {}, inline([line, ...more].join("\n"))));
    }
  }
  return nodes;
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split("|");
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
}

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const found of text.matchAll(INLINE)) {
    const [whole, code, strong, stressed, label, url] = found;
    nodes.push(text.slice(done, found.index));
    if (code) nodes.push(element("code", {}, code));
    else if (label) nodes.push(link(url, label));
    else nodes.push(element(strong ? "strong" : "em", {}, inline(strong ?? stressed)));
    done = found.index + whole.length;
  }
  return [...nodes, text.slice(done)];
}
