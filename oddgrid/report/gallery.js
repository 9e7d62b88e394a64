"use strict";

// Text only ever enters the page as text nodes.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function markView([kind, left, top, right, bottom]) {
  const mark = make("span", { className: `mark ${kind}` });
  const percent = (share) => `${100 * share}%`;
  Object.assign(mark.style, {
    left: percent(left), top: percent(top), width: percent(right - left), height: percent(bottom - top),
  });
  return mark;
}

function figureView(figure, images) {
  const image = make("img", { src: `data:image/jpeg;base64,${images[figure.image]}`, alt: "" });
  const caption = make("figcaption", {}, figure.caption);
  if (figure.detail) caption.append(make("details", {}, make("summary", {}, "prompt"), figure.detail));
  return make("figure", {}, make("div", { className: "frame" }, image, ...figure.marks.map(markView)), caption);
}

function cardView(card, images) {
  const [first, ...others] = card.figures.map((figure) => figureView(figure, images));
  const tags = Object.values(card.tags).map((tag) => make("span", { className: "tag" }, tag));
  const facts = card.facts.flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text)]);
  const words = make("div", {}, make("h3", {}, card.title), ...tags, make("dl", {}, ...facts));
  return make("article", {}, first ?? "", words, others.length ? make("div", { className: "steps" }, ...others) : "");
}

for (const gallery of document.querySelectorAll(".gallery")) {
  const { cards, images, perPage } = JSON.parse(gallery.querySelector("script").textContent);
  const filters = [...new Set(cards.flatMap((card) => Object.keys(card.tags)))].map((name) => {
    const values = [...new Set(cards.map((card) => card.tags[name]).filter(Boolean))].sort();
    const options = [new Option(`any ${name}`, ""), ...values.map((value) => new Option(value, value))];
    return make("select", { name, ariaLabel: name }, ...options);
  });
  const search = make("input", { type: "search", placeholder: "search the text", ariaLabel: "search" });
  const [previous, next] = ["previous", "next"].map((name) => make("button", { name }, name));
  const [count, list] = [make("output"), make("div", { className: "cards" })];
  let first = 0;

  function show(start) {
    const wanted = search.value.toLowerCase();
    const holds = (text) => text.toLowerCase().includes(wanted);
    const kept = cards.filter(
      (card) =>
        filters.every((filter) => !filter.value || card.tags[filter.name] === filter.value) &&
        (holds(card.title) || card.facts.some(([, text]) => holds(text))),
    );
    const page = kept.slice(start, start + perPage);
    first = start;
    list.replaceChildren(...page.map((card) => cardView(card, images)));
    count.value = page.length ? `${start + 1} to ${start + page.length} of ${kept.length}` : "none";
    previous.disabled = start === 0;
    next.disabled = start + perPage >= kept.length;
  }

  for (const control of [...filters, search]) control.oninput = () => show(0);
  previous.onclick = () => show(first - perPage);
  next.onclick = () => show(first + perPage);
  if (cards.length > 1) gallery.append(make("nav", {}, ...filters, search, previous, next, count));
  gallery.append(list);
  show(0);
}
