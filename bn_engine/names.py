"""Which layers make up a model."""


def within(name: str, model: str) -> bool:
    """A model is the layer of its own name, and those whose names go on from there with a dot."""
    return name == model or name.startswith(f"{model}.")


def family_of(name: str) -> str:
    """The widest model that a layer belongs to."""
    return name.partition(".")[0]
