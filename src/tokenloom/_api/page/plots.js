// Live plots, with a line for each worker.

const WINDOW_SECONDS = 60;
const COLORS = ["#6d66f2", "#0fa89a", "#e8871e", "#e0529c", "#3b9cf0", "#84a82a", "#a864e0", "#d9534f"];

// A figure is a ratio, read from a worker's present values and from what its totals gained since the last
// poll. The headline divides the sums over all workers. Where nothing was measured, the line has no point.
const FIGURES = [
  { title: "Throughput", unit: "tokens/s", adds: true,
    ratio: (now, gain) => [(gain("first_tokens") + gain("later_tokens")) / gain("seconds"), 1] },
  { title: "Queue", unit: "waiting", adds: true, ratio: (now) => [now.waiting, 1],
    note: (replicas) => `, ${sum(replicas.map((each) => each.running))} running` },
  { title: "First token", unit: "ms", ratio: (now, gain) => [1000 * gain("first_token_seconds"), gain("replies")] },
  { title: "Between tokens", unit: "ms", ratio: (now, gain) => [1000 * gain("later_token_seconds"), gain("later_tokens")] },
  { title: "KV use", unit: "%", ratio: (now) => [100 * now.kv_use, 1] },
  { title: "Cache hits", unit: "% of prompt", ratio: (now, gain) => [100 * gain("cached_tokens"), gain("prompt_tokens")] },
];

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const rounded = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 100 ? 1 : 0 });

function colored(node, replica) {
  node.style.setProperty("--replica", COLORS[replica % COLORS.length]);
  return node;
}

function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function roundCeiling(highest) {
  const power = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  return power * [1, 2, 3, 5, 10].find((factor) => power * factor >= highest);
}

class Plot {
  #figure;
  #points = [];
  #stretch = 0; // points are joined only within one
  #headline = element("strong", "", "–");
  #unit = element("small", "");
  #top = element("small", "top");
  #svg = svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });

  constructor(figure) {
    this.#figure = figure;
    const reading = element("p", "", this.#headline, " ", this.#unit);
    const caption = element("figcaption", "", figure.title);
    byId("plots").append(element("figure", "card", caption, reading, this.#top, this.#svg));
  }

  /** `changes` holds each worker's present values and its `gain`. */
  add(seconds, changes) {
    const { ratio, adds, unit, note } = this.#figure;
    const measured = changes
      .map(({ now, gain }) => [now.replica, ...ratio(now, gain)])
      .filter(([, amount, count]) => count > 0 && Number.isFinite(amount));
    this.#points = this.#points.filter((point) => seconds - point.seconds <= WINDOW_SECONDS);
    for (const [replica, amount, count] of measured) {
      this.#points.push({ seconds, replica, stretch: this.#stretch, value: amount / count });
    }
    if (measured.length) {
      const count = adds ? 1 : sum(measured.map((each) => each[2]));
      this.#headline.textContent = rounded(sum(measured.map((each) => each[1])) / count);
    } else if (!this.#points.length) {
      this.#headline.textContent = "–";
    }
    this.#unit.textContent = unit + (note?.(changes.map(({ now }) => now)) ?? "");
    this.#draw(seconds);
  }

  /** Leaves a gap for a time in which nothing is known. */
  interrupt(seconds) {
    this.#stretch += 1;
    this.#points = this.#points.filter((point) => seconds - point.seconds <= WINDOW_SECONDS);
    this.#headline.textContent = "–";
    this.#unit.textContent = this.#figure.unit;
    this.#draw(seconds);
  }

  #draw(seconds) {
    const top = roundCeiling(Math.max(0, ...this.#points.map((point) => point.value)));
    this.#top.textContent = rounded(top);
    const lines = [...new Set(this.#points.map((point) => point.replica))].map((replica) => {
      const points = this.#points.filter((point) => point.replica === replica);
      const line = colored(svgElement("g", { "data-replica": replica }), replica);
      for (const stretch of new Set(points.map((point) => point.stretch))) {
        const places = points
          .filter((point) => point.stretch === stretch)
          .map((point) => [100 - (100 * (seconds - point.seconds)) / WINDOW_SECONDS, 100 - (100 * point.value) / top]);
        const trace = `M${places.join("L")}h0`; // the last step makes a lone point visible
        line.append(svgElement("path", { class: "area", d: `${trace}V100H${places[0][0]}Z` }));
        line.append(svgElement("path", { class: "trace", d: trace }));
      }
      return line;
    });
    this.#svg.replaceChildren(...lines);
  }
}

const plots = FIGURES.map((figure) => new Plot(figure));
let lastValues = new Map();

const pageSeconds = () => performance.now() / 1000; // which, unlike the server's clock, never stops

/** With `forget`, the plots start afresh. */
function interruptPlots(forget = false) {
  lastValues = new Map();
  for (const plot of plots) plot.interrupt(forget ? Infinity : pageSeconds());
}

function plotState({ seconds, replicas }) {
  if (!replicas.length) interruptPlots();
  const changes = replicas.map((totals) => {
    const now = { ...totals, seconds };
    const before = lastValues.get(now.replica) ?? now;
    return { now, gain: (name) => Math.max(now[name] - before[name], 0) }; // a restart resets the totals
  });
  lastValues = new Map(changes.map(({ now }) => [now.replica, now]));
  for (const plot of plots) plot.add(pageSeconds(), changes);
  const labels = replicas.map(({ replica }) => colored(element("span", "", `replica ${replica}`), replica));
  byId("legend").replaceChildren(...labels);
}
