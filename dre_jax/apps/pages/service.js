// The page's backend when `dre-jax serve` answers.
export const NOTE = "Photos are sent to this server, and not kept.";
const token = new URLSearchParams(location.search).get("token");

async function call(path, options = {}) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(60000) }).catch(() => {
    throw Object.assign(new Error("The server does not answer."), { isGeneral: true });
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw Object.assign(new Error(answer.error?.replace(/ Send the image.*/, "") ?? "The server failed."), { status: response.status, isGeneral: [401, 403, 502, 503, 504].includes(response.status) });
  return answer;
}

export const load = () => call("model.json");

export async function predict(file, tries = 30) {
  try {
    return await call("predict", { method: "POST", body: file });
  } catch (error) {
    if (error.status !== 503 || !tries) throw error;
    await new Promise((resolve) => setTimeout(resolve, 1000));
    return predict(file, tries - 1);
  }
}

export async function drift() {
  const { recent, warning } = await call("health").catch(() => ({}));
  return warning ? `As a batch, this server's last ${recent.images} photos are unlike those that the model was checked on, and ${recent.unknown} are unknown. Do not trust its confidence.` : "";
}
