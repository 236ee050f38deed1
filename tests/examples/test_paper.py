import re

from matplotlib.image import imread

from examples import paper


def test_the_remote_layer_learns_as_the_local_one_and_before_the_plain_network(server, tmp_path, capsys):
    figure = tmp_path / "paper.png"
    flags = "--rates 0.5 --seeds 1 --steps 30 --plain-steps 30 --target 0.7"
    paper.main([*flags.split(), "--url", server.url, "--output", str(figure)])
    printed = capsys.readouterr().out
    steps = dict(re.findall(r"^\| 0\.5 \| (.+?) \| (.+?) \|", printed, re.MULTILINE))
    assert steps["No normalization"] == "not reached"
    assert int(steps["RemoteBatchNorm"]) == int(steps["nn.BatchNorm1d"]) <= 30
    assert float(printed.split()[-1]) < 1e-9
    assert imread(figure).std() > 0
    assert server.http.get("/v1/layers", params={"prefix": "paper."}).json()["layers"] == []
