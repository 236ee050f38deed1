"""How well the tools for whole models do, on pretrained networks and real photos."""
