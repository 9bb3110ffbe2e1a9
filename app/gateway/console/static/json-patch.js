// The JSON Patch (RFC 6902) that leads from one value to another, and names only what differs.

import { isObject } from "./format.js";

export const isMapping = (value) => isObject(value) && !Array.isArray(value);

export const pointerTo = (parent, key) =>
  `${parent}/${String(key).replaceAll("~", "~0").replaceAll("/", "~1")}`;

const hasId = (item) => isMapping(item) && item.id != null;
const nameOf = (item) => JSON.stringify(hasId(item) ? { id: item.id } : [item]);

/** If both are a part of a list, `offset` is the index there of their first item. */
export function patchBetween(old, typed, path, offset = 0) {
  if (Array.isArray(old) && Array.isArray(typed)) return listPatch(old, typed, path, offset);
  if (isMapping(old) && isMapping(typed))
    return Object.keys({ ...old, ...typed }).flatMap((key) => {
      const at = pointerTo(path, key);
      if (!Object.hasOwn(typed, key)) return { op: "remove", path: at };
      if (!Object.hasOwn(old, key)) return { op: "add", path: at, value: typed[key] };
      return patchBetween(old[key], typed[key], at);
    });
  const isSame = JSON.stringify(old) === JSON.stringify(typed);
  return isSame ? [] : [{ op: "replace", path, value: typed }];
}

/** Find each typed item among the old ones, so that it stays the value that the server has. */
function listPatch(old, typed, path, offset) {
  const at = (index) => pointerTo(path, offset + index);
  const sources = sourcesOf(old, typed);
  const used = new Set(sources);
  const order = [...old.keys()].filter((index) => used.has(index));
  const patch = [...old.keys()]
    .filter((index) => !used.has(index))
    .reverse()
    .map((index) => ({ op: "remove", path: at(index) }));
  const place = (source, index) => {
    if (source === undefined) {
      order.splice(index, 0, -1);
      return { op: "add", path: at(index), value: typed[index] };
    }
    const from = order.indexOf(source, index);
    if (from !== index) order.splice(index, 0, ...order.splice(from, 1));
    const move = from === index ? [] : [{ op: "move", from: at(from), path: at(index) }];
    return [...move, ...patchBetween(old[source], typed[index], at(index))];
  };
  return [...patch, ...sources.flatMap(place)];
}

/** Return the old index of each typed item: by its id or its value, or else as an edit in place. */
function sourcesOf(old, typed) {
  const byName = Map.groupBy(old.keys(), (index) => nameOf(old[index]));
  const sources = typed.map((item) => byName.get(nameOf(item))?.shift());
  const used = new Set(sources);
  let free = 0;
  return sources.map((source, index) => {
    if (source !== undefined) {
      free = source + 1;
      return source;
    }
    if (free >= old.length || used.has(free) || hasId(old[free]) || hasId(typed[index]))
      return undefined;
    used.add(free);
    return free++;
  });
}
