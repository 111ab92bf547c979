// What a finished race shows, and what it does not.

const MIN_TOKENS_TO_TIME = 16;

/**
 * Returns the findings of a race, each with a `text` and a `tone`, which is its CSS class.
 *
 * It takes the two replies, and the server's statistics from before and after them.
 */
export function judge(speculative, plain, before, after) {
  const findings = [compareSpeeds(speculative, plain, after), ...compareTokens(speculative.tokenIds, plain.tokenIds)];
  if (after.drafter_always_runs) {
    const text = "This drafter does some work in the plain run too, which flatters it. spec-exec bench avoids that.";
    findings.push({ tone: "note", text });
  }
  const numOwnTokens = speculative.tokenIds.length + plain.tokenIds.length;
  if (after.generated_tokens - before.generated_tokens > numOwnTokens) {
    findings.push({ tone: "note", text: "Other requests ran during the race, so its timings are not comparable." });
  }
  return findings;
}

function compareSpeeds(speculative, plain, stats) {
  if (stats.mode === null) {
    return { tone: "note", text: "Nothing drafts on this server, so both runs were plain. Start it with --draft." };
  }
  const isTimed = (reply) => reply.tokenIds.length >= MIN_TOKENS_TO_TIME && reply.tokensPerSecond !== null;
  if (!isTimed(speculative) || !isTimed(plain)) {
    return { tone: "note", text: "The reply was too short to time." };
  }
  if (!speculative.speculation.total_draft_tokens) {
    return { tone: "note", text: "Nothing was drafted for this prompt, so there is no speed-up to measure." };
  }
  const speedUp = (speculative.tokensPerSecond / plain.tokensPerSecond).toFixed(2);
  if (Number(speedUp) > 1) return { tone: "headline good", text: `${speedUp}× as fast` };
  return { tone: "headline", text: `${speedUp}× as fast: no gain` };
}

function compareTokens(first, second) {
  let numShared = 0;
  while (numShared < first.length && first[numShared] === second[numShared]) numShared += 1;
  if (numShared === first.length && numShared === second.length) {
    return [{ tone: "badge good", text: `Identical tokens: ${numShared} of ${numShared}` }];
  }
  const reason = "On a GPU or through transformers, a near tie can fall either way. Relaxed acceptance differs too.";
  return [
    { tone: "badge bad", text: `The tokens differ from token ${numShared + 1}` },
    { tone: "note", text: reason },
  ];
}
