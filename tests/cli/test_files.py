"""Every text file that a user can hand over gives the same result however an editor saved it."""

import codecs
import json
import shutil

import pytest

import tokenmill
import tokenmill.library
import tokenmill.server
from tests import tiny
from tests.adapters.trained import write_peft
from tests.scripted import HI, ScriptedModel
from tokenmill.cli import main

SAVED = {
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "both": lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
}
TEMPLATE = "{% for m in messages %}\n{{ m.role }}: é\n{{ m.content + '\n' }}\n{% endfor %}\n"
SCHEMA = json.dumps({"enum": ["café", "tea"]}, indent=1, ensure_ascii=False)
GRAMMAR = '# Drinks\nroot ::= drink "\n"\n\ndrink ::= "café" |\n "tea"\n'
FILES = {
    "run m": "Two lines,\nof café\n",  # on standard input
    "run m Hi --system-file {}": "Be brief,\nand kind.\n",
    "run m Hi --json-schema-file {}": SCHEMA,
    "run m Hi --grammar-file {}": GRAMMAR,
    "run m Hi --chat-template-file {}": TEMPLATE,
    "serve m --json-schema-file {}": SCHEMA,
    "serve m --grammar-file {}": GRAMMAR,
    "serve m --chat-template-file {}": TEMPLATE,
    "serve m --api-key-file {}": "alpha\n\n# a comment\nbeta\n",
    "serve --models-preset {}": "[a]\nmodel = a.gguf\ntemp = 0.5\nload-on-startup = true\n",
}


@pytest.fixture
def effects(monkeypatch, tmp_path, pipe):
    """What a command line does with a file: its exit code, and all that reaches the library."""

    def run(line, data):
        seen, path = [], tmp_path / "file"
        path.write_bytes(data)
        with ScriptedModel("tea") as model:

            def load(source, on_progress=None, memory=None, **options):
                seen.append((source, options))
                return model

            def serve(catalog, sock, keys, **settings):
                catalog.start()
                seen.append(keys.callers)

            monkeypatch.setattr(tokenmill.library, "load", load)
            monkeypatch.setattr(tokenmill.server, "serve", serve)
            pipe(b"" if "{}" in line else data)
            port = ["--port", "0"] * line.startswith("serve")
            code = main([*(word.format(path) for word in line.split()), *port])
            return code, seen, [(list(r.prompt), r.grammar) for r in model.requests]

    return run


@pytest.mark.parametrize("line", FILES)
def test_a_commands_file_may_have_a_bom_or_crlf(effects, capsys, line):
    data = FILES[line].encode()
    plain = effects(line, data)
    assert plain[0] == 0
    assert effects(line, data.replace(b"a", b"b")) != plain
    for saved in SAVED.values():
        assert effects(line, saved(data)) == plain
    assert effects(line, FILES[line].encode("utf-16"))[0] == 1
    assert "utf-8" in capsys.readouterr().err.lower()


@pytest.mark.parametrize("line", ["run m Hi", "run m Hi --system-file {}"])
def test_blank_lines_at_the_end_of_a_prompt_file_do_not_count(effects, line):
    assert effects(line, b"Be brief.\n\n  \n") == effects(line, b"Be brief.") != effects(line, b"")


def test_an_empty_template_file_is_refused(effects, capsys):
    assert effects("run m Hi --chat-template-file {}", b"\n")[0] == 1
    assert "is empty" in capsys.readouterr().err


def test_a_models_and_an_adapters_files_may_have_a_bom_or_crlf(tmp_path):
    tiny.write_folder(tmp_path / "plain" / "model", max_shard_size="200KB")
    write_peft(tmp_path / "plain" / "model", tmp_path / "plain" / "lora")
    (tmp_path / "plain" / "model" / "chat_template.jinja").write_bytes(TEMPLATE.encode())

    def answer(root):
        with tokenmill.load(root / "model", lora=root / "lora", device="reference") as model:
            found = model.generate(HI, max_tokens=2, temperature=0, logprobs=1)
        return found.usage.prompt_tokens, found.logprobs

    plain = answer(tmp_path / "plain")
    for name, saved in SAVED.items():
        root = shutil.copytree(tmp_path / "plain", tmp_path / name)
        for path in [*root.glob("*/*.json"), *root.glob("*/*.jinja")]:
            path.write_bytes(saved(path.read_bytes()))
        assert answer(root) == plain
