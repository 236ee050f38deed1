"""`/v1`, health and metrics. An endpoint's name is its OpenAPI `operationId` and its `operation` label."""
