// The dialogue browser. Strings enter the page only as text nodes.
const MAX_LISTED_DIALOGUES = 2000;
const MAX_COLOURED_ADVANTAGE = 3; // The advantage at which a token's colour saturates.
const END_REASONS = { leave: "a participant left", max_turns: "it reached the turn limit" };

const getElement = (id) => document.getElementById(id);
const filters = [...document.querySelectorAll(".filter")];
let source;
let baseline; // The source that `source` is paired with, if any.
let baselineDialogues; // By title.

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const createRow = (tag, className, cells) => createElement("tr", className, ...cells.map((cell) => createElement(tag, "", cell)));
const formatSigned = (value) => (value === null ? "-" : (value > 0 ? "+" : "") + value.toFixed(3));
const renderField = (label, text) => createElement("p", "", createElement("b", "", `${label}: `), text);
const renderBadge = (text, className = "") => createElement("span", `badge ${className}`, text);
const readSource = (index) => JSON.parse(document.querySelectorAll("script.source")[index].textContent);
const getFlagLabel = (flag) => ({ worse: "Worse", left: source.isChat ? "Partner left" : "Agent left", repeated: "Repeated" })[flag];

function renderToken([text, advantage]) {
  const span = createElement("span", "", text);
  const opacity = 0.7 * Math.min(Math.abs(advantage) / MAX_COLOURED_ADVANTAGE, 1);
  span.style.background = advantage > 0 ? `rgba(30,120,220,${opacity})` : `rgba(240,120,20,${opacity})`;
  span.title = formatSigned(advantage);
  return span;
}

function renderNode({ status, branches, advantages }) {
  const rows = branches.map(([name, branchStatus, text, cost, reply, gain]) =>
    createRow("td", branchStatus === "selected" ? "selected" : "", [`${name}\n${branchStatus}`, text, cost ?? "-", reply, formatSigned(gain)]),
  );
  const heading = createRow("th", "", ["Branch", source.isChat ? "Message" : "Action", "Tokens", "Partner's reply", "Gain"]);
  const legend = ". The teacher finds blue tokens likelier than the student does, and orange ones less likely.";
  return [
    ...(rows.length > 1 ? [createElement("div", "scroll", createElement("table", "", heading, ...rows))] : []),
    ...(advantages.length ? [createElement("p", "advantages", ...advantages.map(renderToken))] : []),
    createElement("p", "note", status + (advantages.length ? legend : "")),
  ];
}

function renderTurn({ seat, text, node, isRepeat }, names) {
  const message = renderField(names[seat], text);
  if (isRepeat) message.append(renderBadge("repeat"));
  return createElement("div", seat ? "turn partner" : "turn", message, ...(node ? renderNode(node) : []));
}

function renderRating({ judge, criteria }) {
  const caption = createElement("th", "", `Rated by ${judge}`);
  caption.colSpan = 3;
  return createElement("table", "rating", createElement("tr", "", caption), ...criteria.map((cells) => createRow("td", "", cells)));
}

function renderTranscript(owner, dialogue, role) {
  const heading = createElement("h3", "", role + owner.name);
  const section = createElement("section", "transcript", heading);
  section.style.setProperty("--agent-colour", owner.colour);
  if (!dialogue) {
    section.append(createElement("p", "note", "This case has no complete dialogue."));
    return section;
  }
  if (dialogue.tokens !== null) heading.append(renderBadge(`${dialogue.tokens} tokens`));
  if (dialogue.flags.worse) heading.append(renderBadge("worse", "fail"));
  const systemPrompt = owner.systemPrompts?.[dialogue.systemPromptIndex];
  if (systemPrompt) section.append(createElement("details", "", createElement("summary", "", "System prompt"), systemPrompt));
  const endReasons = dialogue.endReasons.map((reason) => END_REASONS[reason] ?? reason).join(", ");
  section.append(
    ...dialogue.turns.map((turn) => renderTurn(turn, dialogue.names)),
    createElement("p", "note", `Ended: ${endReasons || "incomplete"}.`),
    ...(dialogue.ratings ?? []).map(renderRating),
  );
  return section;
}

function showDialogue() {
  const dialogue = source.dialogues[getElement("dialogue-list").value];
  if (!dialogue) return getElement("dialogue").replaceChildren();
  const transcripts = baseline
    ? [renderTranscript(baseline, baselineDialogues.get(dialogue.title), "Before: "), renderTranscript(source, dialogue, "After: ")]
    : [renderTranscript(source, dialogue, "")];
  getElement("dialogue").replaceChildren(
    createElement("p", "", dialogue.situation),
    ...dialogue.goals.flatMap((goal, seat) => (goal ? [renderField(`${seat ? "Partner" : "Agent"}'s goal`, goal)] : [])),
    createElement("div", "transcripts", ...transcripts),
  );
}

function showDialogueList() {
  const query = getElement("search").value.toLowerCase();
  const sliceIndex = getElement("slice").selectedIndex - 1;
  const requiredFlags = filters.filter((filter) => filter.checked).map((filter) => filter.value);
  const isMatch = ({ title, situation, turns, flags, slices }) =>
    requiredFlags.every((flag) => flags[flag]) &&
    (sliceIndex < 0 || slices.includes(sliceIndex)) &&
    [title, situation, ...turns.map((turn) => turn.text)].some((text) => text.toLowerCase().includes(query));
  const matches = [...source.dialogues.entries()].filter(([, dialogue]) => isMatch(dialogue));
  const list = getElement("dialogue-list");
  list.replaceChildren(...matches.slice(0, MAX_LISTED_DIALOGUES).map(([index, { title }]) => new Option(title, index)));
  list.selectedIndex = 0;
  const truncation = matches.length > MAX_LISTED_DIALOGUES ? `, the first ${MAX_LISTED_DIALOGUES} listed` : "";
  getElement("match-count").textContent = `${matches.length} of ${source.dialogues.length} dialogues${truncation}`;
  showDialogue();
}

function showSource() {
  source = readSource(getElement("source").selectedIndex);
  baseline = Number.isInteger(source.baselineIndex) ? readSource(source.baselineIndex) : null;
  baselineDialogues = new Map(baseline?.dialogues.map((dialogue) => [dialogue.title, dialogue]));
  const slices = source.slices ?? [];
  getElement("slice").replaceChildren(...["All slices", ...slices].map((label) => new Option(label)));
  getElement("slice").hidden = !slices.length;
  for (const filter of filters) {
    const count = source.dialogues.filter((dialogue) => dialogue.flags[filter.value]).length;
    filter.nextElementSibling.textContent = `${getFlagLabel(filter.value)} (${count})`;
    filter.parentElement.hidden = filter.value === "worse" && !baseline;
    if (filter.parentElement.hidden) filter.checked = false;
  }
  showDialogueList();
}

getElement("source").onchange = showSource;
getElement("search").oninput = showDialogueList;
for (const control of [getElement("slice"), ...filters]) control.onchange = showDialogueList;
getElement("dialogue-list").onchange = showDialogue;
showSource();
