// Waiting, and keeping work from piling up.

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Run `work` one at a time. All calls made during a run share the one run that follows it. */
export function serial(work) {
  let last = Promise.resolve();
  let waiting = null;
  return () => {
    const start = () => {
      waiting = null;
      return work();
    };
    return (waiting ??= last = last.then(start, start));
  };
}

/** Call `draw` at most once for each frame. */
export function perFrame(draw) {
  let frame = 0;
  return () => {
    if (frame) return;
    frame = requestAnimationFrame(() => {
      frame = 0;
      draw();
    });
  };
}
