"""The routes that manage layers and models: settings, state, versions, streams and fits."""
