// What a finished race shows, and what it does not.

const MIN_TOKENS_TO_TIME = 16;

/**
 * Returns the findings of a race, each with a `text` and a `tone`, which is its CSS class.
 *
 * It takes the two replies, and the server's statistics from before and after them.
 */
export function judge(speculative, plain, before, after) {
  const findings = compareSpeeds(speculative, plain, after);
  findings.push(...compareTokens(speculative.tokenIds, plain.tokenIds));
  if (after.drafter_always_runs) {
    findings.push(note("This drafter works in the plain run too, which flatters it. spec-exec bench avoids that."));
  }
  const numOwnTokens = speculative.tokenIds.length + plain.tokenIds.length;
  if (after.generated_tokens - before.generated_tokens > numOwnTokens) {
    findings.push(note("Other requests ran during the race, so its timings are not comparable."));
  }
  return findings;
}

function compareSpeeds(speculative, plain, stats) {
  const obstacle = whyNoSpeedUp(speculative, plain, stats);
  if (obstacle) return [note(obstacle)];

  const speedUp = (speculative.tokensPerSecond / plain.tokensPerSecond).toFixed(2);
  const overallRate = (reply) => reply.tokenIds.length / reply.seconds;
  const overall = (overallRate(speculative) / overallRate(plain)).toFixed(2);
  const hasGained = Number(speedUp) > 1;
  return [
    { tone: hasGained ? "headline good" : "headline", text: `${speedUp}× as fast${hasGained ? "" : ": no gain"}` },
    note(`after the first token, and ${overall}× overall`),
  ];
}

/** Returns why the race has no speed-up to show, or null if it has one. */
function whyNoSpeedUp(speculative, plain, stats) {
  const isTimed = (reply) => reply.tokenIds.length >= MIN_TOKENS_TO_TIME && reply.tokensPerSecond !== null;
  if (stats.mode === null) return "Nothing drafts on this server, so both runs were plain. Start it with --draft.";
  if (!isTimed(speculative) || !isTimed(plain)) return "The reply was too short to time.";
  if (!speculative.speculation.total_draft_tokens) return "Nothing was drafted, so there is no speed-up to measure.";
  return null;
}

function compareTokens(first, second) {
  let numShared = 0;
  while (numShared < first.length && first[numShared] === second[numShared]) numShared += 1;
  if (numShared === first.length && numShared === second.length) {
    return [{ tone: "badge good", text: `Identical tokens: ${numShared} of ${numShared}` }];
  }
  return [
    { tone: "badge bad", text: `The tokens differ from token ${numShared + 1}` },
    note("On a GPU or through transformers, a near tie can fall either way. Relaxed acceptance differs too."),
  ];
}

function note(text) {
  return { tone: "note", text };
}
