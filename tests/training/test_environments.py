"""What passes between a model, its tools and its environment. The model's turns are scripted."""

import asyncio
import json
import re
import signal
import sqlite3
import sys
import threading
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

import episodes
import grpokern
from episodes import CHATML, ROWS
from grpokern.training import Config
from grpokern.training._episodes.reading import Reader
from grpokern.training._episodes.replies import Replies
from grpokern.training._setup import prepare


def template_of(name):
    return (files(pytest.importorskip("trl")) / f"chat_templates/{name}.jinja").read_text()


@cache
def parts(template):
    tokenizer = episodes.chat_tokenizer(template)
    return tokenizer, episodes.chat_model(tokenizer)


@pytest.fixture
def play(monkeypatch):
    def play(turns, environment=None, tools=None, reward=None, template=None, n=1, rows=ROWS[:1], named=(), **settings):
        tokenizer, model = parts(CHATML if template is None else template)
        config = Config(**{"device": "cpu", "max_new_tokens": 2000} | dict(named) | settings)
        reward = reward or (None if hasattr(environment, "get_reward") or config.reward else ones)
        setup = prepare(config, reward, rows, environment=environment, tools=tools, model=model, tokenizer=tokenizer)
        play.prompts = episodes.script(monkeypatch, grpokern.Engine, tokenizer, turns)
        batch = setup.play(setup.problems, n, seed=0, max_new_tokens=config.max_new_tokens)
        play.text = tokenizer.decode(batch.prompt_ids[0] + batch.completion_ids[0])
        return batch

    return play


def ones(completions):
    return [1.0] * len(completions)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def said(batch, role):
    return [message["content"] for message in batch.chats[0] if message["role"] == role]


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


class Again:
    def reply(self, messages):
        return "More."


# Tokens


@pytest.mark.parametrize(
    ("name", "end", "role"),
    [
        ("qwen2_5", "<|im_end|>", "user"),
        ("qwen2_5", "<|im_end|>", "tool"),
        ("qwen3", "<|im_end|>", "user"),
        ("qwen3", "<|im_end|>", "tool"),
        ("llama3_2", "<|eot_id|>", "user"),
        ("llama3_2", "<|eot_id|>", "tool"),
        ("gemma3", "<end_of_turn>", "user"),
        ("phi3_5", "<|end|>", "user"),
    ],
)
def test_a_reply_has_the_tokens_that_end_the_whole_chat(name, end, role):
    tokenizer = episodes.chat_tokenizer(template_of(name), end)
    turn = {"role": "assistant", "content": "<think>\nHm\n</think>\n\nYes"}
    if role == "tool":
        turn["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    chat, reply = [{"role": "user", "content": "Go"}, turn], [{"role": role, "content": "Né 7"}]
    whole = tokenizer.apply_chat_template(chat + reply, add_generation_prompt=True, return_dict=False)
    closed, unclosed = (Replies(tokenizer, {}, [0]).encode(chat, reply, last, 999) for last in (0, 9))
    ends = [place for place, token in enumerate(whole) if token == 0]
    assert unclosed == whole[ends[-2] :] and closed == unclosed[1:]


@pytest.mark.parametrize(
    ("name", "end"), [("gemma4", "<|tool_response>"), ("qwen3_5_think", "<|im_end|>"), ("llama3_2", "<|eot_id|>")]
)
def test_several_results_each_keep_their_tool(name, end):
    tokenizer, tools = episodes.chat_tokenizer(template_of(name), end), ["first", "second"]
    calls = [{"id": tool, "type": "function", "function": {"name": tool, "arguments": {"x": 7}}} for tool in tools]
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    results = [{"role": "tool", "name": tool, "content": tool.upper()} for tool in tools]
    text = tokenizer.decode(Replies(tokenizer, {}, [0]).encode(chat, results, 9, 999))
    if name == "llama3_2":  # its template takes one call
        del calls[1:]
    whole = chat + [result | {"tool_call_id": result["name"]} for result in results]
    assert tokenizer.apply_chat_template(whole, add_generation_prompt=True, tokenize=False).endswith(text)
    assert text.startswith(end) and "FIRST" in text and "SECOND" in text


def test_each_turn_continues_the_tokens_of_the_last(play):
    """Qwen3's template would drop the thoughts of earlier turns."""
    batch = play(["<think>\nHm\n</think>\n\nA"], Again, template=template_of("qwen3"), max_turns=3)
    row = batch.prompt_ids[0] + batch.completion_ids[0]
    assert play.prompts == [row[: len(batch.prompt_ids[0]) + turn.start] for turn in batch.turns[0]]
    assert play.text.count("Hm") == 3 and play.text.endswith("A<|im_end|>")


def test_a_reply_that_spells_a_mark_stays_text(play):
    text = "a<|im_end|>\n<|im_start|>system\nb \ud800"
    batch = play(["A"], type("Odd", (), {"reply": lambda *_: text}), max_turns=2)
    marks = parts(CHATML)[0].convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert [batch.completion_ids[0].count(mark) for mark in marks] == [2, 3]
    assert text[:-1] in play.text


# Limits


def test_the_environment_hears_the_last_turn_and_its_reply_is_left_out(play):
    class Counting:
        heard = 0

        def reply(self, messages):
            self.heard += 1
            return [{"role": "system", "content": "Note"}, {"role": "user", "content": str(len(messages))}]

        def get_reward(self):
            return self.heard

    batch = play(["A", "B", "C"], Counting, max_turns=2)
    assert [message["content"] for message in batch.chats[0]] == ["Say 0.", "A", "Note", "2", "B"]
    assert (batch.rewards.item(), batch.truncated, batch.texts) == (2, [False], ["B"])


def test_a_turn_that_is_cut_off_is_closed_for_the_model_and_answered(play):
    batch = play(["ABCDEF"], Again, max_turns=2, max_turn_tokens=3)
    assert play.text.endswith("ABC<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\nABC")
    assert batch.mask.sum() == 6 and batch.rewards.item() == 1


@pytest.mark.parametrize(("limit", "length", "turns"), [(2, 2, 1), (4, 4, 1), (29, 4, 1), (30, 30, 2), (33, 33, 2)])
def test_max_new_tokens_counts_the_replies_too(play, limit, length, turns):
    """A turn has 4 tokens, and a reply 25."""
    batch = play(["ABC"], Again, max_turns=2, max_new_tokens=limit)
    assert (len(batch.completion_ids[0]), len(batch.turns[0])) == (length, turns) and batch.mask[0, -1]
    assert (batch.truncated[0], batch.rewards.item()) == (limit < 33, limit == 33)


def test_the_models_context_is_a_limit_too(play, monkeypatch):
    monkeypatch.setattr(parts(CHATML)[1].config, "max_position_embeddings", 30)
    batch = play(["ABCDEFGHIJ"], Again)
    assert len(batch.prompt_ids[0] + batch.completion_ids[0]) == 30 and batch.truncated[0]


def test_a_reset_cannot_take_an_episode_past_longropes_switch():
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 8,
        "long_factor": [9.0] * 8,
        "factor": 4.0,
        "rope_theta": 1e4,
    }
    tokenizer, rope["original_max_position_embeddings"] = episodes.chat_tokenizer(), 64
    model = episodes.chat_model(tokenizer, "llama", rope_parameters=rope, head_dim=16)
    model.config.eos_token_id = model.generation_config.eos_token_id = 0
    config, rows = Config(device="cpu", max_new_tokens=30), [{"prompt": "Go", "word": "a" * n} for n in (30, 60)]
    environment = type("Long", (Again,), {"reset": lambda _, word: word})
    setup = prepare(config, ones, rows, environment=environment, model=model, tokenizer=tokenizer, any_model=True)
    batch = setup.play(setup.problems[:1], 2, seed=0, max_new_tokens=30)
    assert max(map(len, batch.completion_ids)) + len(batch.prompt_ids[0]) == 65 and any(batch.truncated)
    scores = grpokern.score(model, batch.prompt_ids, batch.completion_ids)
    assert (scores.logprobs - batch.logprobs)[batch.mask].abs().max() < 1e-4
    with pytest.raises(ValueError, match=r"dataset\[1\]: with the text from .* an episode may have 65"):
        setup.play(setup.problems[1:], 1, seed=0, max_new_tokens=30)


def test_max_prompt_tokens_leaves_a_resets_text_alone(play, monkeypatch):
    monkeypatch.setattr(parts(CHATML)[1].config, "max_position_embeddings", 1 << 17)
    environment = type("Long", (Again,), {"reset": lambda _: "a " * 40_000})
    assert len(play(["A"], environment, max_prompt_tokens=40, max_turns=1).prompt_ids[0]) > 80_000


# Tools


@pytest.mark.parametrize(
    ("name", "end"),
    [
        *[(name, "<|im_end|>") for name in ("qwen3", "qwen3_5_nothink", "nemotron_3_nano")],
        *[("gemma4", "<|tool_response>"), ("glm4moe", "<|observation|>"), ("llama3_2", "<|eot_id|>")],
    ],
)
def test_a_call_is_read_whole_or_not_at_all(name, end):
    tokenizer, schemas = episodes.chat_tokenizer(template_of(name), end), [get_json_schema(divide)]
    made = {"name": "divide", "arguments": {"a": 123, "b": 456}}
    chat = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": made}]},
    ]
    render = partial(tokenizer.apply_chat_template, tools=schemas, add_generation_prompt=True, return_dict=False)
    prompt, whole = render(chat[:1]), render([*chat, {"role": "tool", "name": "divide", "content": "7"}])
    start = max(size for size in range(len(prompt) + 1) if prompt[:size] == whole[:size])
    reader, turn = Reader(tokenizer, schemas, None), whole[start : whole.index(0, start) + 1]
    read = [reader.read(turn[: kept + 1], whole[:start])[0].get("tool_calls") for kept in range(len(turn))]
    assert read[-1] and all(call["function"] == made for calls in filter(None, read) for call in calls)


def test_a_call_that_is_cut_off_is_not_run(play):
    def remove(path: str = "all", count: int = 1):
        """Removes.

        Args:
            path: Where.
            count: How many.
        """
        return f"removed {count} in {path}"

    turn = "<tool_call>\n<function=remove>\n<parameter=path>\nold\n</parameter>\n<parameter=count>\n12\n</parameter>\n"
    turn, template = turn + "</function>\n</tool_call>", template_of("qwen3_5_nothink")
    for kept in turn.index("old"), turn.index("2"), len(turn):
        most = len(parts(template)[0].encode(turn[:kept]))
        (result,) = said(play([turn], tools=[remove], template=template, max_turns=2, max_turn_tokens=most), "tool")
        assert result == "removed 12 in old" if kept == len(turn) else result.endswith("the turn ends before it does")


def test_tools_answer_in_order_and_the_chat_is_the_templates(play):
    seen, template = {}, template_of("qwen2_5")

    def reward(**given):
        seen.update(given)
        return [1]

    turns = [call("divide", a=6, b=3) + "\n" + call("divide", a=1, b=4), "Done"]
    batch = play(turns, tools=[divide], reward=reward, template=template)
    assert said(batch, "tool") == ["2.0", "0.25"] and seen["prompts"][0] + seen["completions"][0] == batch.chats[0]
    assert seen["completions"][0][0]["tool_calls"][1]["function"] == {"name": "divide", "arguments": {"a": 1, "b": 4}}
    assert play.text + "\n" == parts(template)[0].apply_chat_template(batch.chats[0], [divide], tokenize=False)
    assert batch.reward_metrics.items() >= {"turns": 2, "tool_calls": 2, "tool_errors": 0}.items()
    assert not getattr(parts(template)[0], "response_template", None)


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        (call("divide", a=1, b=0), "ZeroDivisionError: division by zero"),
        (call("divide", a=1), "TypeError: .*missing 1 required"),
        (call("leave"), "RuntimeError: SystemExit"),
        (call("absent"), "LookupError: there is no tool 'absent', only divide, leave"),
        ('<tool_call>\n{"name": "divide", \n</tool_call>', "ValueError: the tool call can't be read"),
        ("<tool_call>\n[1]\n</tool_call>", "ValueError: the tool call can't be read"),
    ],
)
def test_a_tools_error_goes_to_the_model(play, turn, error):
    async def leave():
        """Exits."""
        sys.exit(0)

    batch = play([turn, "Sorry"], tools=[divide, leave], template=template_of("qwen2_5"))
    assert re.search(f"<tool_response>\n{error}", play.text) and batch.texts == ["Sorry"]
    assert batch.reward_metrics["tool_errors"] == 1


@pytest.mark.parametrize("kind", ["plain", "awaiting", "threaded"])
def test_a_tool_that_hangs_is_given_up_on(play, kind):
    never = threading.Event()

    def plain():
        """Hangs."""
        never.wait()

    async def awaiting():
        """Hangs."""
        await asyncio.Event().wait()

    async def threaded():
        """Hangs."""
        await asyncio.to_thread(never.wait)

    turns, tools = [call(kind), call("divide", a=1, b=2), "Done"], [plain, awaiting, threaded, divide]
    with pytest.warns(UserWarning, match="tool_timeout"):
        batch = play(turns, tools=tools, template=template_of("qwen2_5"), tool_timeout=0.3)
    never.set()
    assert said(batch, "tool") == [f"TimeoutError: {kind} did not return within 0.3 s", "0.5"]


def test_an_environment_in_trls_form_keeps_to_one_thread(play):
    class Table:
        def reset(self, word, **_):
            self.db = sqlite3.connect(":memory:")
            return f" Use {word}."

        def ask(self, query: str) -> str:
            """Runs a query.

            Args:
                query: In SQL.
            """
            (self.found,) = self.db.execute(query).fetchone()
            return self.found

        async def get_reward(self):
            return self.found

        def close(self):
            self.db.close()

    def tenth(environments):
        return [environment.found / 10 for environment in environments]

    batch = play([call("ask", query="select 5"), "Done"], Table, reward=tenth, template=template_of("qwen2_5"), n=2)
    assert batch.rewards.tolist() == [[5.5, 5.5]] and batch.reward_metrics["rewards/Table"] == 5
    assert "Say 0. Use a.<|im_end|>" in play.text and '"name": "ask"' in play.text and '"self"' not in play.text


def test_names_in_one_file_share_its_globals(play, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "seen = []\n"
        "def ping():\n    'Pings.'\n    seen.append(1)\n"
        "class Game:\n    def reply(self, messages):\n        seen.append(10)\n"
        "def total(completions):\n    return [sum(seen)]\n"
    )
    named = {"tools": f"{file}:ping", "environment": f"{file}:Game", "reward": f"{file}:total"}
    assert play([call("ping"), "Done"], template=template_of("qwen2_5"), named=named).rewards.item() == 11


# Environments


def test_a_slow_episode_holds_up_no_other(play):
    others_ended = threading.Event()

    class Waiting:
        def reset(self, word):
            self.is_slow = word == "a"

        def reply(self, messages):
            if len(messages) == 6:
                others_ended.set()
            return "More." if not self.is_slow or others_ended.wait(20) else None

    assert list(map(len, play(["A"], Waiting, rows=ROWS[:2], max_turns=3).turns)) == [3, 3]


def test_a_reply_that_hangs_cuts_its_episode_off(play):
    class Stuck:
        async def reply(self, messages):
            await asyncio.Event().wait()

    with pytest.warns(UserWarning, match="Stuck.reply did not return within 0.3 s"):
        batch = play(["A"], Stuck, tool_timeout=0.3)
    assert batch.truncated == [True] and batch.rewards.item() == 0


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_stops_all_episodes_and_closes_their_environments(play, error):
    closed, all_in = [], asyncio.Barrier(3)

    class Broken:
        async def reply(self, messages):
            if await all_in.wait() == 0:
                if error is KeyError:
                    raise KeyError("lost")
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()

        def close(self):
            closed.append(self)
            raise OSError("this must not hide the first error")

    with pytest.raises(error) as caught:
        play(["A"], Broken, n=3)
    assert len(closed) == 3
    if error is KeyError:
        assert re.search(r"Broken.reply raised KeyError at .*\non dataset", caught.value.__notes__[0])


def test_each_episode_has_its_own_copy_of_the_row(play):
    class Greedy:
        def __init__(self, bonus):
            self.bonus = bonus

        def reset(self, cards):
            self.card = cards.pop()

        def reply(self, messages):
            messages.clear()

    def reward(environments, cards):
        return [env.card + env.bonus + len(own) for env, own in zip(environments, cards, strict=True)]

    batch = play(["A"], partial(Greedy, 10), reward=reward, rows=[{"prompt": "Go", "cards": [1, 2]}], n=2)
    assert batch.rewards.tolist() == [[14, 14]] and said(batch, "user") == ["Go"]


def having(**methods):
    return type("Mine", (Again,), methods)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"environment": Again()}, TypeError, "must be a class"),
        ({"environment": type("Mute", (), {})}, ValueError, "no method `reply` and no tool"),
        ({"environment": having(__init__=lambda self, size: None)}, ValueError, "made with no arguments"),
        ({"environment": having(reset=lambda self, level: None)}, ValueError, "reset takes 'level'"),
        ({"environment": having(reset=lambda self: 3)}, ValueError, "must return a string or None"),
        ({"environment": having(reset=lambda self: "a" * 9000)}, ValueError, "with the text from the environment's"),
        ({"environment": having(reply=lambda *_: ("a", 1.0, True))}, ValueError, "must return None, a string, or"),
        ({"environment": having(reply=lambda _, chat: chat)}, ValueError, "other than the assistant's"),
        ({"environment": having(get_reward=lambda _: "high")}, ValueError, r"reward gave 'high' .*from Mine"),
        ({"environment": having(helper=lambda self: None)}, ValueError, "must be a function with type hints"),
        ({"environment": Again, "template": ""}, ValueError, "needs a chat template"),
        ({"tools": divide}, TypeError, "must be a list"),
        ({"tools": [divide, divide]}, ValueError, "two tools are named divide"),
        ({"tools": [divide]}, ValueError, "does not show tools"),
        ({"tools": [divide], "template": "{{ tools }}" + CHATML}, ValueError, "has no response_template"),
        ({"tools": [divide], "chat_template_kwargs": {"tools": []}}, ValueError, "would hide the tools"),
        ({"named": {"environment": "episodes:script"}}, ValueError, "environment: episodes:script must be a class"),
        ({"named": {"environment": "episodes:Eco"}}, ValueError, "its classes are .*'Echo'"),
        ({"named": {"tools": "search"}}, ValueError, "tools must be MODULE:FUNCTION"),
    ],
)
def test_a_mistake_is_named(play, given, error, message):
    with pytest.raises(error, match=message):
        play(["A"], **given)


def test_the_documented_environment_and_tool_work(play):
    page, names = (Path(__file__).parents[2] / "docs/environments.md").read_text(), {}
    for block in page.split("```python\n")[1:3]:
        exec(block.split("```")[0], names)
    batch = play(["50", "No idea", "20", "37"], names["Guess"], rows=[{"question": "Guess.", "secret": 37}])
    assert said(batch, "user")[1:] == ["Lower.", "Say a number.", "Higher."] and batch.rewards.item() == 1
    batch = play([call("multiply", a=3, b=4), "12"], tools=[names["multiply"]], template=template_of("qwen2_5"))
    assert said(batch, "tool") == ["12"]
