import createClient from "openapi-fetch";
import type { paths } from "./any-tensor.js";

await createClient<paths>().POST("/v1/layers/{name}/infer", {
  params: { path: { name: "houses" } },
  body: { data: [{ rooms: 3 }] },
});
