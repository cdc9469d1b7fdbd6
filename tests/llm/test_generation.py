"""Generation, from Python and the command line."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import requant
from requant.cli import main
from requant.llm.sampling import Sampler
from tests.support.decoders import CONTEXT, decoder, texts, tokenizer


def command(*words):
    return CliRunner().invoke(main, [str(word) for word in words])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("llm")
    decoder(num_hidden_layers=1).save_pretrained(root / "model")
    tokenizer().save_pretrained(root / "model")
    (root / "text.txt").write_text("\r\n".join(texts()), "utf-8-sig")
    flags = "--llm", "--target", "cpu", "--context", CONTEXT, "--calibration", root / "text.txt"
    result = command("compile", root / "model", *flags, "-o", root / "out")
    assert result.exit_code == 0, result.output
    assert "KL to float" in result.stdout
    return root / "out"


@pytest.fixture
def llm(folder):
    return requant.load(folder)


def test_the_folder_holds_none_of_the_text(folder, llm):
    files = b"".join(path.read_bytes() for path in folder.iterdir())
    for text in texts():
        ids = llm.tokenizer.encode(text)[:8]
        forms = text[:24].encode(), str(ids)[1:-1].encode(), *(np.array(ids, kind).tobytes() for kind in ("i4", "i8"))
        assert not any(form in files for form in forms)


def greedy(llm, prompt, count):
    ids = llm.tokenizer(prompt)["input_ids"]
    for _ in range(count):
        ids.append(int(llm.logits([ids])[0, -1].argmax()))
    return ids[-count:]


@pytest.mark.parametrize("prompt", ["a", "Once", "eleven long", "past one chunk!"])
def test_greedy_text_follows_the_logits(llm, prompt):
    assert llm.generate(prompt, max_new_tokens=5) == llm.tokenizer.decode(greedy(llm, prompt, 5))


def test_it_stops_at_a_stop_token_or_a_full_context(llm):
    assert llm._layout.stop_tokens == (257,)
    expected = greedy(llm, "Once", CONTEXT - 4)
    assert llm.generate("Once") == llm.tokenizer.decode(expected)
    llm._layout = llm._layout.model_copy(update={"stop_tokens": (expected[3],)})
    assert llm.generate("Once") == llm.tokenizer.decode(expected[: expected.index(expected[3])])


def test_a_stream_never_splits_a_character(llm):
    ids = llm.tokenizer("né 日本")["input_ids"]
    assert list(llm._pieces([], iter(ids))) == list("né 日本")


def test_a_chat_goes_through_the_template(llm):
    expected = llm.tokenizer.decode(greedy(llm, "<s>u:Hi</s>a:", 4))
    assert llm.generate("Hi", 4, chat=True) == llm.generate([{"role": "user", "content": "Hi"}], 4) == expected


def test_a_seed_fixes_the_samples(llm):
    first, again, other = (llm.generate("Once", 12, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert llm.generate("Once", 6, temperature=5.0, top_k=1) == llm.generate("Once", 6)


def test_samples_follow_the_distribution():
    logits = np.log([0.1, 0.5, 0.1, 0.3])
    for sampler, expected in (
        (Sampler(1.0, None, 1.0, 0), [0.1, 0.5, 0.1, 0.3]),
        (Sampler(1.0, None, 0.7, 0), [0, 0.625, 0, 0.375]),
        (Sampler(0.5, 2, 1.0, 0), [0, 25 / 34, 0, 9 / 34]),
    ):
        counts = np.bincount([sampler(logits) for _ in range(3000)], minlength=4)
        np.testing.assert_allclose(counts / 3000, expected, atol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("x" * 21), "21 tokens.* outgrow the context of 20"),
        (lambda llm: llm.stream("x" * 15, 6), "15 tokens and 6 more.* outgrow the context of 20"),
        (lambda llm: llm.logits([[1] * 21]), "outgrow the context"),
        (lambda llm: llm.generate(""), "prompt is empty"),
        (lambda llm: llm.logits([[1, 260]]), "token 260 is outside"),
        (lambda llm: llm.logits([[1], [2]]), r"shape \[1, n\]"),
        (lambda llm: llm.generate("x", top_k=3), "Give a temperature"),
        (lambda llm: llm.generate("x", temperature=-1), "temperature=-1"),
        (lambda llm: llm.generate("x", temperature=None), "temperature=None: it must be a number"),
        (lambda llm: llm.generate("x", temperature=1, top_p="0.9"), "top_p='0.9': it must be a number"),
        (lambda llm: llm.generate([{"role": "user", "text": "Hi"}]), "has no content"),
        (lambda llm: llm.generate([{"content": "Hi"}]), "chat template cannot take the prompt"),
        (lambda llm: llm.generate("x", 2.5), "max_new_tokens=2.5: it must be a whole number"),
        (lambda llm: llm.generate(["a", "b"]), "Pass one text, or a list of messages"),
        (lambda llm: llm.generate("a\udce9"), "not valid Unicode at character 1"),
        (lambda llm: llm.logits([[1, 2], [3]]), "rows of several lengths"),
    ],
)
def test_bad_prompts_are_refused(llm, call, message):
    with pytest.raises(requant.Error, match=message):
        call(llm)


def test_the_commands(folder, llm):
    text = llm.generate("Once", 6, temperature=0.8, seed=3)
    words = "generate", folder, "Once", "--max-new-tokens", 6, "--temperature", 0.8, "--seed", 3
    assert command(*words).stdout_bytes.decode() == text + "\n"
    assert json.loads(command(*words, "--json").stdout) == {"text": text}
    assert command("report", folder).stdout == f"{llm.report}\n"
    assert "decode.onnx" in command("inspect", folder).stdout

    compile_words = "compile", folder.parent / "model", "--target", "cpu", "-o", folder.parent / "other"
    for words, message in (
        (("generate", folder, "x" * 30), "outgrow the context"),
        (("run", folder, folder.parent / "text.txt", "-o", folder.parent / "y.npz"), "Use `requant generate`"),
        (("compare", folder, "--device-output", folder.parent / "text.txt"), "Use `requant generate`"),
        ((*compile_words, "--llm"), "needs --calibration"),
        ((*compile_words, "--llm", "--min-sqnr", 0), "--min-sqnr does not apply"),
        ((*compile_words, "--context", 32), "Add --llm"),
    ):
        result = command(*words)
        assert result.exit_code == 2
        assert message in result.stderr
