// All content is made here, from nodes and strings. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function html(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const cell = (...children) => html("td", {}, ...children);
export const numberCell = (text) => html("td", { class: "number" }, text);

// Keeps the children that are unchanged, and with them the reader's selection.
export function show(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (child.tagName === "TR" && old.tagName === "TR") show(old, [...child.children]);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

// Characters that cannot be seen, or that reorder their neighbours, are shown as escapes.
export function nameOf(text) {
  const escaped = (character) =>
    character === "\n" ? "\\n" : `\\u{${character.codePointAt(0).toString(16)}}`;
  const pieces = text
    .split(/([\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}])/u)
    .map((piece, index) => (index % 2 ? html("span", { class: "escape" }, escaped(piece)) : piece));
  return html("bdi", { class: "name" }, ...pieces);
}
