import createClient from "openapi-fetch";
import type { paths } from "./api.js";

declare const process: { argv: string[] };

const [baseUrl, name] = process.argv.slice(2);
const client = createClient<paths>({ baseUrl });
await client.PUT("/v1/layers/{name}", { params: { path: { name } }, body: { num_features: 2, eps: 3 } });
const { data, error } = await client.POST("/v1/layers/{name}/infer", {
  params: { path: { name } },
  body: { data: [[2, 4]] },
});
console.log(JSON.stringify(data ?? error));
