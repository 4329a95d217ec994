"""`task=generate`: which tokens are learnt, their loss, LoRA's exact form, and generation."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import TOPICS
from helpers import data_for, run_on
from tiny_models import tiny

import undrift
from conf.compose import compose
from conf.errors import BadInputError
from task.data.signature import Origin
from task.data.tokenizing import open_tokenizer
from task.objectives.scoring import scores_of, tally_of
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn

# Fillers of the tests' vocabulary stand for the roles, and for the end of a turn.
TEMPLATE = (
    "{% for m in messages %}{{ 'says' if m.role == 'assistant' else 'today' }} {{ m.content }} "
    "after {% endfor %}{{ 'says' if add_generation_prompt }}"
)
PAIRS = [{"prompt": topic[0], "response": " ".join(topic[1:])} for topic in TOPICS]


@pytest.fixture
def chatty(tokenizer):
    settings = tiny("llama", tokenizer)
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(tokenizer, eos_token="after")
    loaded.chat_template = TEMPLATE
    loaded.save_pretrained("tiny")
    return f"task=generate {settings}"


def write(rows, path="rows.jsonl"):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return f"task.path={path}"


def marked(settings):
    """Return the first row, with its learnt tokens in capitals."""
    data = data_for(*settings.split())
    words = open_tokenizer(data.tokenizer).convert_ids_to_tokens
    tokens = data.train.take(np.zeros(1, int)).inputs.tolist()
    return " ".join(words(t).upper() if t >= 0 else words(~t) for t in tokens)


def test_only_what_the_assistant_writes_is_learnt(chatty, tokenizer):
    expected = "today treaty after says MINISTER BORDER ELECTION AFTER"
    assert marked(f"{chatty} {write(PAIRS[:1] * 5)}") == expected
    nested = [{"ask": "treaty", "cases": [{"in": "", "out": "minister border election"}]}] * 5
    named = "task.prompt=[ask,cases.0.in] task.response=cases.0.out"
    assert marked(f"{chatty} {write(nested)} {named}") == expected

    turns = zip(
        ["user", "assistant"] * 3, ["goal", "coach", "bank", "profit", "chip"], strict=False
    )
    chats = write([{"messages": [{"role": r, "content": c} for r, c in turns]}] * 5)
    assert marked(f"{chatty} {chats}") == (
        "today goal after says COACH AFTER today bank after says PROFIT AFTER"
    )
    Path("lines.txt").write_bytes(b"\xef\xbb\xbf" + b"big robot orbit\r\n\r\n" * 5)
    assert marked(f"{chatty} task.path=lines.txt") == "big ROBOT ORBIT AFTER"
    Path("tiny/chat_template.jinja").unlink()
    assert marked(f"{chatty} {write(PAIRS[:1] * 5)}") == "treaty MINISTER BORDER ELECTION AFTER"


ANSWER = "{{ m.content }} after "


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # a token that ends the whole chat, and begins as the user's does
            TEMPLATE.replace("if add_generation_prompt", "if add_generation_prompt else 'treaty'"),
            "today goal after says COACH ROBOT AFTER today bank after says PROFIT AFTER TREATY",
        ),
        (  # thoughts that only the last answer keeps
            TEMPLATE.replace(
                ANSWER,
                "{{ 'big' if loop.last and m.role == 'assistant' }} "
                "{{ m.content if loop.last else m.content.split(' ')[-1] }} after ",
            ),
            "today goal after says ROBOT AFTER today bank after says BIG PROFIT AFTER",
        ),
        (
            TEMPLATE.replace(ANSWER, "{{ m.content if loop.last or m.role == 'user' }} after "),
            "today goal after says after today bank after says PROFIT AFTER",
        ),
    ],
)
def test_every_answer_is_learnt_as_the_whole_chat_shows_it(chatty, template, expected):
    Path("tiny/chat_template.jinja").write_text(template)
    turns = zip(["user", "assistant"] * 2, ["goal", "coach robot", "bank", "profit"], strict=True)
    chats = write([{"messages": [{"role": r, "content": c} for r, c in turns]}] * 5)
    assert marked(f"{chatty} {chats}") == expected
    notes = data_for(*chatty.split(), chats).raw.notes
    assert any("earlier answers" in note for note in notes) == ("ROBOT" not in expected)


def test_a_template_gets_the_same_date_on_every_day(chatty):
    dated = "{% if strftime_now is defined %}{{ strftime_now('%-d %b %Y, %H:%M') }}{% endif %}"
    Path("tiny/chat_template.jinja").write_text(f"{dated} {TEMPLATE}")
    tokenizer = open_tokenizer(data_for(*chatty.split(), write(PAIRS * 2)).tokenizer)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "goal"}], tokenize=False)
    assert text == "1 Jan 2025, 00:00 today goal after "


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"question": "a"}, "", "Name yours with task.messages"),
        ({"messages": [{"from": "human"}]}, "", "row 1: 'messages' must list messages"),
        ({"messages": [{"role": "user", "content": "a"}]}, "", "no message is the assistant's"),
        ({"prompt": "a", "response": ""}, "", "row 1: column 'response' is empty"),
        (PAIRS[0], "task.prompt=prompt.0.a", "there is no 'prompt.0.a'"),
        (PAIRS[0], "task.max_tokens=4", "no response that begins within task.max_tokens=4"),
        (PAIRS[0], "task.max_tokens=4000", "has 2048 positions"),
        (PAIRS[0], "model.train=head", "adds no head"),
        (PAIRS[0], "refit=ridge", "task=generate does not have"),
    ],
)
def test_what_cannot_be_learnt_is_refused(chatty, row, settings, cause):
    with pytest.raises(BadInputError, match=cause):
        run_on(f"{chatty} {write([row] * 5)} {settings}")


def trainer_for(settings):
    config, data = compose(settings.split()), data_for(*settings.split())
    return Trainer.for_run(config.training, data.signature, "cpu"), data.train


def test_the_loss_is_that_of_transformers_alone_or_in_a_padded_batch(chatty):
    rows = [pair | {"prompt": "big " * n + pair["prompt"]} for n, pair in enumerate(PAIRS * 2)]
    trainer, train = trainer_for(f"{chatty} {write(rows)}")
    outputs, batch = trainer.predict(trainer.initial, train), train.take()
    tokens, offsets = torch.tensor(batch.inputs).long(), torch.tensor(batch.offsets)
    assert np.allclose(trainer.model._losses(tokens, offsets).detach(), outputs[:, 0], atol=1e-4)

    padded = torch.nn.utils.rnn.pad_sequence(tokens.split(offsets.diff().tolist()), True, -1)
    plain = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    loss = plain(torch.maximum(padded, ~padded), labels=padded.where(padded >= 0, -100)).loss.item()
    scores = scores_of(trainer.objective, tally_of(trainer.objective, train.labels, outputs))
    assert scores == pytest.approx({"loss": loss, "perplexity": np.exp(loss)}, rel=1e-4)


@pytest.mark.parametrize("kind", ["gpt_neox", "mamba"])
def test_other_causal_models_train_every_adapter(chatty, kind):
    tiny(kind)
    settings = f"{chatty} {write(PAIRS * 2)} local.lr=0.1 local.steps=1"
    trainer, train = trainer_for(settings)
    tokens = torch.tensor(train.take(np.zeros(1, int)).inputs).long()[None]
    plain = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    loss = plain(torch.maximum(tokens, ~tokens), labels=tokens.where(tokens >= 0, -100)).loss
    found = trainer.predict(trainer.initial, train)[0, 0]
    assert found == pytest.approx((loss * (tokens >= 0).sum()).item(), rel=1e-4)
    trained = trainer.train(trainer.initial, train, Turn(0, 1, 0), Correction())
    trainer.layout.write(trained.weights)
    moved = [w.any() for name, w in trainer.model.named_parameters() if "lora_B" in name]
    assert (trainer.model.network.config.model_type, len(moved) > 0) == (kind, True)
    assert all(moved)
    assert len(trainer.model.continued([np.array([3]), np.array([4, 5])], 2, 0)) == 2


def test_lora_trains_an_output_layer_only_if_it_is_new_or_a_stored_run_did(chatty):
    settings = f"{chatty} {write(PAIRS * 2)}"

    def trains_output(trainer):
        return trainer.model.network.get_output_embeddings().weight.requires_grad

    config = transformers.AutoConfig.from_pretrained("tiny", tie_word_embeddings=False)
    config.save_pretrained("tiny")
    assert trains_output(trainer_for(settings)[0])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("tiny")
    assert not trains_output(trainer_for(settings)[0])
    stored = data_for(*settings.split()).signature.model_copy(update={"origin": Origin()})
    assert trains_output(Trainer.for_run(compose(settings.split()).training, stored, "cpu"))


def test_a_model_that_sees_the_next_token_is_refused(chatty):
    tiny("bert")
    with pytest.raises(BadInputError, match="not a causal"):
        trainer_for(f"{chatty} {write(PAIRS * 2)} task.max_tokens=20")


def test_the_likeliest_token_is_taken_whatever_the_model_prefers(chatty):
    def written():
        model = trainer_for(f"{chatty} {write(PAIRS * 2)}")[0].model
        return model.continued([np.array([n, n + 1]) for n in range(3, 11)], 8, 0)

    plain, path = written(), Path("tiny/generation_config.json")
    path.write_text('{"num_beams": 4, "no_repeat_ngram_size": 1, "eos_token_id": 0}')
    assert written() == plain


def test_checkpointing_changes_nothing_and_bf16_halves_only_what_is_frozen(chatty):
    settings, updates = f"{chatty} {write(PAIRS * 2)} local.lr=0.1", []
    for extra in ("", "model.gradient_checkpointing=true", "precision=bf16"):
        trainer, train = trainer_for(f"{settings} {extra}")
        updates.append(trainer.train(trainer.initial, train, Turn(0, 1, 0), Correction()).update)
    assert np.array_equal(updates[0], updates[1])
    assert np.corrcoef(updates[0], updates[2])[0, 1] > 0.99
    kinds = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize(("freeze", "is_exact"), [("[]", False), ("lora_A", True)])
def test_with_a_frozen_the_mean_of_the_adapters_is_the_mean_of_the_models(chatty, freeze, is_exact):
    settings = f"{chatty} {write(PAIRS * 2)} model.freeze={freeze} local.lr=0.3 local.steps=3"
    trainer, train = trainer_for(settings)
    ends = [
        trainer.train(trainer.initial, train.select(rows), Turn(0, 1, 0), Correction()).weights
        for rows in (np.arange(2), np.arange(2, 4))
    ]

    def change(trainable):
        trainer.layout.write(trainer.initial._replace(trainable=trainable))
        return trainer.model.network.model.layers[0].mlp.down_proj.get_delta_weight("default")

    first, second = (end.trainable for end in ends)
    mean = (change(first) + change(second)) / 2
    assert torch.allclose(change((first + second) / 2), mean, atol=1e-6) == is_exact


@pytest.mark.slow
def test_sites_teach_answers_that_predict_and_the_exports_all_give(cli, chatty):
    Path("sites").mkdir()
    for n in range(2):
        write(PAIRS[n::2] * 10, f"sites/{n}.jsonl")
    settings = f"{chatty} task.sites=sites local.optimizer=adamw local.lr=0.02 local.steps=2"
    settings += " local.batch_size=16 eval_every=100 task.validation=0 policy.min_rows=1"
    undrift.run(*settings.split(), rounds=2, out="r")
    run = undrift.run(resume="r", rounds=30)
    assert run.summary["test_perplexity"] == pytest.approx(np.exp(run.summary["test_loss"]))
    write([{"prompt": pair["prompt"]} for pair in PAIRS], "new.jsonl")
    expected = [pair["response"] for pair in PAIRS]
    assert run.predict("new.jsonl")["response"].tolist() == expected
    assert run.predict("new.jsonl", "task.max_new_tokens=1")["response"][0] == "minister"

    for folder, *flags in (["merged"], ["adapter", "--adapter"]):
        assert cli("export", "r", folder, "--format", "huggingface", *flags)[0] == 0
        writer = transformers.pipeline("text-generation", folder)
        chats = [[{"role": "user", "content": pair["prompt"]}] for pair in PAIRS]
        answers = writer(chats, do_sample=False, max_new_tokens=3)
        assert [a[0]["generated_text"][-1]["content"].strip() for a in answers] == expected
    assert not Path("adapter/model.safetensors").exists()
