from matplotlib.image import imread

from examples import covariate_shift


def test_spoiled_images_drift_and_clean_ones_do_not(server, tmp_path, capsys):
    figure = tmp_path / "shift.png"
    covariate_shift.main(["--steps", "80", "--url", server.url, "--output", str(figure)])
    rows = {line.split(" | ")[0].removeprefix("| "): line for line in capsys.readouterr().out.splitlines()}
    assert "drifted" not in rows["clean"]
    assert "drifted" in rows["noise, σ 0.5"]
    assert "drifted" in rows["dimmed to 30%"]
    assert imread(figure).std() > 0
    assert server.http.get("/v1/layers", params={"prefix": "shift."}).json()["layers"] == []
