import re
import runpy
import tomllib

from support import ROOT

from surefit.findings import CATALOGUE, finding, render


def test_a_finding_is_rendered_with_its_users_text_made_harmless():
    found = finding("rnn-not-fused", "a\x1b[31m\nb\x1b]0;title\x07 größe", seen="seen\ntwice", did="did", fix="fix")
    assert render(found).splitlines() == [
        r"warning[rnn-not-fused]: a b\x1b]0;title\x07 größe",
        "  seen  seen",
        "        twice",
        "  did   did",
        "  fix   fix",
        "  more  surefit explain rnn-not-fused",
    ]


def test_the_catalogue_holds_exactly_the_codes_in_use():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert set(re.findall(r'finding\(\s*"([a-z0-9.-]+)"', source)) <= set(CATALOGUE)
    # A cause from public reports is worth describing even where nothing can detect it.
    unused = {code for code, cause in CATALOGUE.items() if not cause.sources and f'"{code}"' not in source}
    assert unused == {code for code, cause in CATALOGUE.items() if cause.retired}


def test_no_code_has_two_entries():
    files = (ROOT / "src/surefit/findings/causes").glob("*.toml")
    assert sum(len(tomllib.loads(path.read_text(encoding="utf-8"))) for path in files) == len(CATALOGUE)


def test_each_entry_is_whole():
    for code, cause in CATALOGUE.items():
        assert re.fullmatch(r"[a-z0-9.]+(-[a-z0-9.]+)+", code)
        assert cause.severity in (["info"] if code.startswith("harmless-") else ["error", "warning", "info"]), code
        assert cause.harmless == code.startswith("harmless-")
        assert not cause.sources or (cause.title and cause.confirm), code


def test_a_rule_may_know_a_better_severity():
    assert finding("ptxas-missing", "", seen="").severity == "warning"
    assert finding("ptxas-missing", "", seen="", severity="error").severity == "error"


def test_the_docs_pages_are_current():
    for name, page in runpy.run_path(ROOT / "docs/write_findings.py")["PAGES"].items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == page, "run `make docs`"
