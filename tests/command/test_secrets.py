"""A URL's secrets in the places where only the command layer meets them. tests/reading/test_urls.py has the rest."""

from pathlib import Path

from lmprep_common.command import hidden_urls
from support import TINY, copy_of, manifest_of, run

URL = "https://bob:it's-SECRET@host.invalid/list?ids[]=1&token=SECRET"


def files_with_the_secret():
    return [str(path) for path in Path("outputs").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


def test_a_url_from_a_default_a_preset_or_a_sweep_reaches_the_script_and_no_file():
    """These keys are only compared, so nothing is fetched."""
    fields = f"default: str = {URL!r}\n    preset: str = ''\n    swept: str = ''"
    body = ["assert settings.default == settings.preset == settings.swept.replace('other', 'host')"]
    script = copy_of("prepare_megatron", ".", body, fields)
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/signed.yaml").write_text(f'# @package _global_\npreset: "{URL}"\n')
    swept = f"swept={URL},{URL.replace('host', 'other')}"
    printed = run(script, TINY, "workers=0", "experiment=signed", swept, "--config-dir", "mine", "-m")
    assert "SECRET" not in printed and "2 finished" in printed
    assert files_with_the_secret() == [] and list(Path("outputs/logs").rglob("config.yaml"))
    assert '"https://host.invalid/list"' in manifest_of(next(Path("outputs/mine").iterdir()))["script"]["text"]


def test_what_is_sent_to_a_node_holds_no_secret(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    hidden_urls.reference_to(URL)
    sent = {"input": [URL], "script": f"URL = {URL!r}", "function": eval(f"lambda: {URL!r}")}
    content = hidden_urls.pickled(sent)
    received = hidden_urls.unpickled(content)
    assert b"SECRET" not in content
    assert (received["input"], received["script"], received["function"]()) == ([URL], sent["script"], URL)
