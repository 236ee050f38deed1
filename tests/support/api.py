"""Plain HTTP, with none of the project's client in between."""

import io
import uuid

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

NPY = {"Content-Type": "application/x-npy"}
JSON = {"Content-Type": "application/json"}
SAFETENSORS = {"Content-Type": "application/x-safetensors"}


def unique_name(prefix="layer"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def to_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response


def refused(response, status, code=None):
    """Check a problem document, and return its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == status
    assert code in (None, problem["code"]), problem
    return problem["detail"]


def scrape(http):
    """Every series, as {(name, ((label, value), ...)): value} with sorted labels."""
    families = text_string_to_metric_families(ok(http.get("/metrics")).text)
    return {(s.name, tuple(sorted(s.labels.items()))): s.value for family in families for s in family.samples}


def series(name, /, **labels):
    return name, tuple(sorted(labels.items()))


class HttpLayer:
    def __init__(self, http, name):
        self.http = http
        self.name = name
        self.path = f"/v1/layers/{name}"

    @classmethod
    def create(cls, http, num_features=1, name=None, **config):
        layer = cls(http, name or unique_name())
        if "feature_names" not in config:
            config["num_features"] = num_features
        ok(http.put(layer.path, json=config), 201)
        return layer

    def get(self, route="", **query):
        return self.http.get(f"{self.path}/{route}".rstrip("/"), params=query)

    def document(self, **query):
        return ok(self.get(**query)).json()

    def put(self, route, body=None, **query):
        return self.http.put(f"{self.path}/{route}", json=body, params=query)

    def put_baseline(self, body, headers=None, **query):
        if isinstance(body, np.ndarray):
            return self.http.put(
                f"{self.path}/baseline", content=to_npy(body), headers=NPY | (headers or {}), params=query
            )
        return self.http.put(f"{self.path}/baseline", json=body, headers=headers, params=query)

    def drift(self, **query):
        return ok(self.get("drift", **query)).json()

    def set_alarm(self, **changes):
        return ok(self.http.patch(f"{self.path}/alarm", json=changes)).json()

    def is_watched(self):
        return {feed["state"] for feed in ok(self.get("alarm")).json()["feeds"]} == {"watching"}

    def incidents(self, **query):
        """The oldest first."""
        return ok(self.http.get("/v1/incidents", params={"prefix": self.name, **query})).json()["incidents"][::-1]

    def patch(self, **changes):
        return self.http.patch(self.path, json=changes)

    def post(self, route, body=None, headers=None, **query):
        """An array goes as npy, a list as JSON data, a dict as JSON, and bytes as they are."""
        url = f"{self.path}/{route}"
        if isinstance(body, np.ndarray):
            body, headers = to_npy(body), NPY | (headers or {})
        if isinstance(body, bytes):
            return self.http.post(url, content=body, headers=headers, params=query)
        return self.http.post(
            url, json={"data": body} if isinstance(body, list) else body, headers=headers, params=query
        )

    def output(self, route, body, **query):
        response = ok(self.post(route, body, **query))
        if isinstance(body, np.ndarray):
            return np.load(io.BytesIO(response.content))
        return np.array(response.json()["data"], float)
