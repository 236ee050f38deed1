"""The routes about traffic: baselines, drift, alarms and incidents."""
