const controls = document.querySelector("form").elements;
const SVG_TAGS = ["svg", "circle", "line", "polyline", "text", "title"];
const PLOT = {left: 62, right: 345, top: 10, bottom: 225};  // In the units of a chart's viewBox.

// Create an HTML or SVG element. String children become text nodes, so users' names are never parsed as markup.
function createElement(tag, attributes, ...children) {
  const namespace = `http://www.w3.org/${SVG_TAGS.includes(tag) ? "2000/svg" : "1999/xhtml"}`;
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(child => child !== false));
  return element;
}

function setChildren(id, ...children) {
  document.getElementById(id).replaceChildren(...children.flat().filter(Boolean));
}

const formatDecimal = value => value.toFixed(3);
const formatInterval = ({low, high}) => low === null ? "" : `${formatDecimal(low)} to ${formatDecimal(high)}`;
const formatEntryName = row => [row.model, row.uq, row.variant].join(" ").trim();
const getMetricTitle = metric => DATA.metrics[metric].title;
const readSelection = () => new URLSearchParams(location.hash.slice(1));

// Fill the control `name` with the [value, label] pairs `options`. Select and return `requestedValue` if it is among
// them, and otherwise `defaultValue`.
function populateSelect(name, options, requestedValue, defaultValue = options[0][0]) {
  const labels = new Map(options);
  const control = controls[name];
  control.replaceChildren(...[...labels].map(([value, label]) => new Option(label, value)));
  control.disabled = labels.size < 2;
  const selectedValue = labels.has(requestedValue) ? requestedValue : defaultValue;
  control.value = selectedValue;
  return selectedValue;
}

// Render the board, set, metric and filters that the URL's fragment selects.
function renderPage() {
  const selection = readSelection();
  const boardOptions = DATA.boards.map(board => [board.name, board.heading]);
  const boardName = populateSelect("board", boardOptions, selection.get("board"));
  const setBoards = DATA.boards.filter(board => board.name === boardName);
  const setOptions = setBoards.map(board => [board.set, `${board.set} (${board.kindLabel})`]);
  const setName = populateSelect("set", setOptions, selection.get("set"));
  const board = setBoards.find(board => board.set === setName);
  const metricOptions = board.metrics.map(name => [name, getMetricTitle(name)]);
  const metric = populateSelect("metric", metricOptions, selection.get("metric"), board.metric);

  const getRank = row => row.estimates[metric]?.rank ?? Infinity;
  const allRows = [...board.rows].sort((first, second) => getRank(first) - getRank(second) || 0);
  let rows = allRows;
  for (const field of ["model", "uq"]) {
    const options = rows.map(row => row[field]).sort().map(name => [name, name]);
    const selectedName = populateSelect(field, [["", "All"], ...options], selection.get(field));
    rows = rows.filter(row => !selectedName || row[field] === selectedName);
  }

  const {title, better, about} = DATA.metrics[metric];
  const captions = board.captions[metric];
  const legend = [captions.bold, "Choose a column's title to rank by it.", ...board.legend].filter(Boolean);
  setChildren("metric-description", createElement("b", {}, `${title}: ${better} is better. `), about);
  setChildren("broken", board.brokenGuarantees.map(sentence => createElement("p", {class: "answer bad"}, sentence)));
  setChildren("sites", board.siteAnswers.length > 0 &&
    createElement("div", {class: "answer"}, board.siteAnswers.map(sentence => createElement("p", {}, sentence))));
  setChildren("summary", captions.summary,
    rows.length < allRows.length && ` Ranks are among all ${allRows.length} entries.`);
  setChildren("board", buildMainTable(board, rows, metric));
  setChildren("legend", legend.map(sentence => createElement("li", {}, sentence)));
  setChildren("glossary", board.columns.flatMap(name =>
    [createElement("dt", {}, getMetricTitle(name)), createElement("dd", {}, DATA.metrics[name].about)]));
  setChildren("detail-tables", board.detailTables.map(([tableTitle, lines]) =>
    createElement("details", {}, createElement("summary", {}, tableTitle), buildTextTable(lines))));
  setChildren("charts", buildCharts(board, setBoards, rows.filter(row => row.estimates[metric]), metric));
}

// Store the `value` of the control `name` in the URL's fragment, and render the page again.
function updateSelection(name, value) {
  const selection = readSelection();
  selection.set("board", controls.board.value);
  selection.set(name, value);
  history.replaceState(null, "", `#${selection}`);
  renderPage();
}

// Return the thead and tbody of the table of `rows`, which are ranked by `metric`.
function buildMainTable(board, rows, metric) {
  const otherMetrics = board.columns.filter(name => name !== metric);
  const estimates = rows.map(row => row.estimates[metric]).filter(Boolean);
  const bounds = estimates.flatMap(({value, low, high}) => [low ?? value, high ?? value]);
  const minimum = Math.min(...bounds);
  const range = Math.max(...bounds) - minimum || 1;
  const toPercent = value => `${3 + 94 * (value - minimum) / range}%`;
  const buildIntervalPlot = ({value, low, high}) => createElement("svg", {class: "interval", "aria-hidden": true},
    createElement("line", {x1: toPercent(low ?? value), x2: toPercent(high ?? value), y1: "50%", y2: "50%"}),
    createElement("circle", {cx: toPercent(value), cy: "50%", r: 4}));

  const header = createElement("tr", {},
    ["Rank", "Method and model", getMetricTitle(metric)].map(text => createElement("th", {}, text)),
    createElement("th", {class: "plot"}, "95% interval"),
    otherMetrics.map(buildMetricHeader),
    ["Seeds", ...DATA.costTitles].map(text => createElement("th", {class: "extra"}, text)));
  const body = rows.map(row => {
    const estimate = row.estimates[metric];
    return createElement("tr", {class: estimate?.tied ? "tied" : ""},
      createElement("td", {}, estimate ? estimate.label : ""),
      buildEntryCell(row),
      buildEstimateCell(estimate, "score"),
      createElement("td", {class: "plot"}, estimate ? buildIntervalPlot(estimate) : ""),
      otherMetrics.map(name => buildEstimateCell(row.estimates[name], "extra")),
      [String(row.seedCount), ...row.costTexts].map(text => createElement("td", {class: "extra"}, text)));
  });
  return [createElement("thead", {}, header), createElement("tbody", {}, body)];
}

// Return a header cell whose button ranks the table by `metric`.
function buildMetricHeader(metric) {
  const button = createElement("button", {type: "button", title: DATA.metrics[metric].about}, getMetricTitle(metric));
  button.onclick = () => updateSelection("metric", metric);
  return createElement("th", {class: "extra"}, button);
}

// Return the cell that names `row`. The name of a composed method may wrap after each "+".
function buildEntryCell(row) {
  const methodParts = row.uq.split(/(?<=\+)/).flatMap(part => [part, createElement("wbr", {})]);
  return createElement("td", {class: "entry"},
    createElement("b", {}, methodParts), createElement("small", {}, `${row.model} ${row.variant}`));
}

// Return the cell of `estimate`. The interval is a tooltip, and is also printed if `className` is "score".
function buildEstimateCell(estimate, className) {
  if (!estimate) return createElement("td", {class: className, title: ""}, "undefined");
  return createElement("td", {class: className, title: formatInterval(estimate)},
    createElement(estimate.tied ? "b" : "span", {}, formatDecimal(estimate.value)),
    className === "score" && createElement("small", {}, formatInterval(estimate)));
}

function buildTextTable([header, ...lines]) {
  const buildRow = (tag, cells) => createElement("tr", {}, cells.map(text => createElement(tag, {}, text)));
  const table = createElement("table", {}, buildRow("th", header), lines.map(cells => buildRow("td", cells)));
  return createElement("div", {class: "scroll"}, table);
}

// Return the charts of `metric` against cost, on other sets, and against the training fraction.
// `setBoards` are the boards of all evaluation sets of `board`'s leaderboard.
function buildCharts(board, setBoards, rows, metric) {
  const title = getMetricTitle(metric);
  const getValue = row => row?.estimates[metric]?.value;
  const getValueOn = (setBoard, row) => getValue(setBoard.rows.find(other => other.key === row.key));
  const createPoint = (row, x, y = getValue(row)) => ({x, y, row, estimate: row.estimates[metric]});
  const charts = [];

  for (const [costIndex, xLabel] of [[1, "Time in seconds"], [2, "Milliseconds per image"]]) {
    const points = rows.filter(row => row.costs?.[costIndex] > 0).map(row => createPoint(row, row.costs[costIndex]));
    const caption = `${title} against cost. ${board.captions[metric].points}`;
    charts.push(buildScatterPlot(points, {xLabel, yLabel: title, caption, isLogarithmic: true}));
  }

  const testBoard = setBoards.find(setBoard => setBoard.kind === "test");
  for (const setBoard of setBoards) {
    const isComparable = testBoard && ["external", "shift"].includes(setBoard.kind);
    if (!isComparable || ![testBoard, setBoard].includes(board)) continue;
    const points = rows.map(row => createPoint(row, getValueOn(testBoard, row), getValueOn(setBoard, row) ?? NaN));
    charts.push(buildScatterPlot(points, {
      xLabel: `${title} on the internal test set`,
      yLabel: `${title} on ${setBoard.set}`,
      caption: `The internal test set against ${setBoard.set}. On the dashed line, an entry scores the same on both.`,
      hasDiagonal: true,
    }));
  }

  const curveRows = rows.filter(row =>
    rows.some(other => other.series === row.series && other.trainingFraction !== row.trainingFraction));
  const curvePoints = curveRows.map(row => createPoint(row, row.trainingFraction));
  charts.push(buildScatterPlot(curvePoints.sort((first, second) => first.x - second.x), {
    xLabel: "Fraction of the training data",
    yLabel: title,
    caption: `${title} with less data. A line joins one entry's points.`,
    joinsSeries: true,
  }));
  return charts;
}

// Return the `ticks` of an axis that spans `values`, and `toPixel`, which maps a value to [startPixel, endPixel].
function createAxis(values, startPixel, endPixel, isLogarithmic) {
  const transform = isLogarithmic ? Math.log10 : Number;
  const positions = values.map(transform);
  const margin = (Math.max(...positions) - Math.min(...positions)) * 0.08 || 0.1;
  const minimum = Math.min(...positions) - margin;
  const maximum = Math.max(...positions) + margin;
  const magnitude = 10 ** Math.floor(Math.log10((maximum - minimum) / 5));
  const step = magnitude * [1, 2, 5, 10].find(factor => (maximum - minimum) / (factor * magnitude) <= 5);
  const ticks = new Set();
  for (let index = Math.ceil(minimum / step); index * step <= maximum; index++) {
    const position = index * step;
    ticks.add(Number(isLogarithmic ? (10 ** position).toPrecision(1) : position.toPrecision(6)));
  }
  const toFraction = value => (transform(value) - minimum) / (maximum - minimum);
  return {
    ticks: [...ticks].filter(tick => toFraction(tick) >= 0 && toFraction(tick) <= 1),
    toPixel: value => startPixel + (endPixel - startPixel) * toFraction(value),
  };
}

// Return a figure of the finite points in `allPoints`, or false if there are too few. `isLogarithmic` applies to x.
function buildScatterPlot(allPoints, {xLabel, yLabel, caption, isLogarithmic, hasDiagonal, joinsSeries}) {
  const points = allPoints.filter(point => Number.isFinite(point.x + point.y));
  if (points.length < (hasDiagonal ? 1 : 2)) return false;
  const {left, right, top, bottom} = PLOT;
  const sharedValues = hasDiagonal && points.flatMap(point => [point.x, point.y]);
  const xAxis = createAxis(sharedValues || points.map(point => point.x), left, right, isLogarithmic);
  const yAxis = createAxis(sharedValues || points.map(point => point.y), bottom, top);
  const toPixels = point => [xAxis.toPixel(point.x), yAxis.toPixel(point.y)];
  const buildText = (attributes, text) => createElement("text", {"text-anchor": "middle", ...attributes}, String(text));
  const buildLine = (className, vertices) => createElement("polyline", {class: className, points: vertices.join(" ")});
  const seriesNames = joinsSeries ? [...new Set(points.map(point => point.row.series))] : [];

  const markers = [];
  const rankLabels = [];
  const labelledPixels = [];
  for (const point of points) {
    const [x, y] = toPixels(point);
    markers.push(createElement("circle", {cx: x, cy: y, r: 4, class: point.estimate.tied ? "" : "hollow"},
      createElement("title", {}, formatEntryName(point.row))));
    // A rank is drawn only where it does not overlap one that is already drawn.
    if (labelledPixels.every(([otherX, otherY]) => Math.abs(x - otherX) > 14 || Math.abs(y - otherY) > 11)) {
      labelledPixels.push([x, y]);
      rankLabels.push(buildText({x: x + 6, y: y - 4, "text-anchor": "start"}, point.estimate.rank));
    }
  }

  const svg = createElement("svg", {viewBox: "0 0 360 270", role: "img", "aria-label": caption},
    buildLine("axis", [[left, top], [left, bottom], [right, bottom]]),
    Boolean(hasDiagonal) && buildLine("axis dashed", [[left, bottom], [right, top]]),
    seriesNames.map(name => buildLine("axis", points.filter(point => point.row.series === name).map(toPixels))),
    xAxis.ticks.map(tick => buildText({x: xAxis.toPixel(tick), y: 241}, tick)),
    yAxis.ticks.map(tick => buildText({x: 57, y: yAxis.toPixel(tick) + 4, "text-anchor": "end"}, tick)),
    buildText({x: 203, y: 262}, xLabel),
    buildText({transform: "translate(12 118) rotate(-90)"}, yLabel),
    markers,
    rankLabels);
  return createElement("figure", {}, svg, createElement("figcaption", {}, caption));
}

document.querySelector("form").onchange = event => updateSelection(event.target.name, event.target.value);
addEventListener("hashchange", renderPage);
renderPage();
