import createClient from "openapi-fetch";
import type { paths } from "./api.js";

declare const process: { argv: string[] };

const [baseUrl, name] = process.argv.slice(2);
const client = createClient<paths>({ baseUrl });
const path = { name };

async function train(data: number[][]) {
  const params = { path, header: { "Idempotency-Key": "first" } };
  return (await client.POST("/v1/layers/{name}/train", { params, body: { data } })).response;
}

await client.PUT("/v1/layers/{name}", { params: { path }, body: { num_features: 1, averaging: "exact", eps: 2 } });
await train([[1], [3]]);
const retried = await train([[1], [3]]);
await client.PUT("/v1/layers/{name}/snapshots/{tag}", { params: { path: { name, tag: "prod" } }, body: {} });
await client.POST("/v1/layers/{name}/observe", { params: { path }, body: { data: [[90], [99]] } });
const { data, error } = await client.POST("/v1/layers/{name}/infer", {
  params: { path, query: { snapshot: "prod" } },
  body: { data: [[6]] },
});
if (error) throw new Error(error.detail);
const output: number = data.data[0][0] ?? NaN;
console.log(retried.headers.get("Idempotent-Replayed"), data.version, output.toFixed(1));
