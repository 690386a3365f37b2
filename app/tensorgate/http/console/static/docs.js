// Starts Swagger UI at /docs. This file and json.js are also served from there.

import { format } from "./json.js";

/** From this file's own address, so that it holds under any prefix and behind any proxy. */
const ROOT = new URL("..", import.meta.url).href;

/** Swagger UI passes a JSON reply through JavaScript's numbers, which round 64-bit integers. */
function exactBody(Original, { React }) {
  return (props) => {
    const isJson = /json/i.test(props.contentType) && typeof props.content === "string";
    const asText = isJson && { contentType: "text/plain", content: format(props.content) };
    return React.createElement(Original, { ...props, ...asText });
  };
}

/** Swagger UI calls a status undocumented even if a range, such as 4XX, covers it. */
function knowingRanges(Original, { React, specSelectors }) {
  return ({ response, ...props }) => {
    const range = `${String(response.get("status"))[0]}XX`;
    const path = ["paths", props.path, props.method, "responses", range];
    const known = specSelectors.specJson().hasIn(path) ? response.delete("notDocumented") : response;
    return React.createElement(Original, { ...props, response: known });
  };
}

const spec = await (await fetch(`${ROOT}openapi.json`)).json();
// A proxy may serve us under a path that the server never sees.
const others = (spec.servers ?? []).filter(({ url }) => !url.startsWith("/"));
spec.servers = [{ url: ROOT.slice(0, -1) }, ...others];

SwaggerUIBundle({
  spec,
  dom_id: "#swagger-ui",
  deepLinking: true,
  validatorUrl: null,
  plugins: [{ wrapComponents: { responseBody: exactBody, liveResponse: knowingRanges } }],
});
