// Requests to the server. A failure is an Error with the reply's `status`, 0 if none came, and its `fields`.

export async function ask(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw failure("That API key is wrong.", 401); // no header could carry it
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw failure("The server cannot be reached.", 0);
  });
  const fields = await response.json().catch(() => null);
  if (response.ok && fields) return fields;
  if (response.ok) throw failure("The server's reply broke off.", 0);
  if (response.status === 401) {
    throw failure(key ? "That API key is wrong." : "This server needs an API key. Enter it above.", 401);
  }
  throw failure(fields?.error ?? `The server answered ${response.status}.`, response.status, fields);
}

function failure(message, status, fields = null) {
  return Object.assign(new Error(message), { status, fields });
}
