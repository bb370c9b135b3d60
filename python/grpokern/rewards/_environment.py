"""The other side of an episode: a user's environment class and tools, checked once and then called."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from grpokern.rewards._calls import Caller, TooSlow
from grpokern.rewards._functions import Function, raised_at
from grpokern.rewards._tools import Message, name_in, schemas_of, unread, use

_PROTOCOL = ("reset", "reply", "get_reward", "close")  # any other public method is a tool


class Environment:
    """What all episodes of a run share. `factory` is a class, a partial of one, or None for tools alone."""

    def __init__(self, factory: Any, tools: Sequence[Function], seconds: float) -> None:
        kind = factory.func if isinstance(factory, partial) else factory
        if factory is not None and not inspect.isclass(kind):
            raise TypeError(f"environment must be a class, of which each episode gets an instance, not {kind!r:.80}")
        if not isinstance(tools, list | tuple):
            raise TypeError(f"tools must be a list of functions, not {tools!r:.80}")
        self.factory, self.functions, self.seconds = factory, list(tools), seconds
        self.name: str = getattr(kind, "__name__", "tools")
        members = dict(inspect.getmembers(kind, inspect.isfunction))
        self.methods = [name for name in members if name[0] != "_" and name not in _PROTOCOL]
        self.schemas = schemas_of([*tools, *(members[name] for name in self.methods)])
        self.has_reward = hasattr(kind, "get_reward")
        # The keywords that a reward gets beyond the usual ones.
        self.offers = ["environments"] * (factory is not None) + ["environment_rewards"] * self.has_reward
        if not (self.schemas or hasattr(kind, "reply")):
            raise ValueError(f"environment {self.name} has no method `reply` and no tool, so nothing answers the model")
        self._reset = list(inspect.signature(members["reset"]).parameters.values())[1:] if "reset" in members else []
        try:
            inspect.signature(factory or (lambda: None)).bind()
        except TypeError as error:
            message = f"environment {self.name} is made with no arguments, and `reset` gets the row: {error}"
            raise ValueError(message) from None

    def keywords(self, prompt: Any, columns: Mapping[str, Any], where: str) -> dict[str, Any]:
        """Those of a row's fields that `reset` takes."""
        row = {"prompt": prompt} | {name: value for name, value in columns.items() if isinstance(name, str)}
        named = {p.name: p for p in self._reset if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if missing := [name for name, p in named.items() if p.default is p.empty and name not in row]:
            raise ValueError(f"{where}: {self.name}.reset takes {missing[0]!r}, but the row has only {list(row)}")
        takes_all = any(p.kind == p.VAR_KEYWORD for p in self._reset)
        return {name: value for name, value in row.items() if takes_all or name in named}

    def reward(self) -> Function:
        """`get_reward` as a reward function, which is logged under the class's name."""

        def reward(environment_rewards: list[Any]) -> list[Any]:
            return environment_rewards

        reward.__name__ = self.name
        return reward


class Instance:
    """An episode's own environment. A tool's error is the model's to read, and any other stops the run."""

    def __init__(self, environment: Environment, where: str) -> None:
        self.object: Any = None
        self.calls, self.errors = 0, 0
        self._environment, self._where, self._caller = environment, where, Caller(environment.seconds)

    async def start(self, prompt: Any, columns: Mapping[str, Any]) -> str:
        """Returns the text to add to the prompt."""
        if self._environment.factory is None:
            return ""
        self.object = await self._call("__init__", self._environment.factory)
        # A group's episodes share the row, and each may change its lists.
        given = self._environment.keywords(prompt, columns, self._where).items()
        own = {name: deepcopy(value) if isinstance(value, list | dict | set) else value for name, value in given}
        text = await self._method("reset", **own)
        if not isinstance(text, str | None):
            raise ValueError(f"{self._subject('reset')} must return a string or None, not {text!r:.80}")
        return text or ""

    async def answer(self, chat: list[Message], unreadable: str | None) -> list[Message] | None:
        """To the turn that ends `chat`: its tools' results, or else the reply. None ends the episode."""
        if unreadable is not None:
            self.calls, self.errors = self.calls + 1, self.errors + 1
            return [unread(unreadable)]
        if calls := chat[-1].get("tool_calls"):
            return await self._use_tools(calls)
        try:
            return await self._reply(chat)
        except TooSlow as error:  # the model may have caused it, as with code that never ends
            warnings.warn(f"{error}, which is tool_timeout. Such an episode is cut off", stacklevel=1)
            raise

    async def _use_tools(self, calls: list[Any]) -> list[Message]:
        """In order, since one may depend on what another did."""
        environment, messages = self._environment, []
        functions = [*environment.functions, *(getattr(self.object, name) for name in environment.methods)]
        tools = dict(zip(map(name_in, environment.schemas), functions, strict=True))
        for call in calls:
            message, failed = await use(call, tools, self._caller)
            messages.append(message)
            self.calls, self.errors = self.calls + 1, self.errors + failed
        return messages

    async def _reply(self, chat: list[Message]) -> list[Message] | None:
        given = await self._method("reply", deepcopy(chat))
        if given is None:
            return None
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = [messages] if isinstance(messages, Mapping) else messages
        if not (isinstance(messages, list | tuple) and messages and all(map(_is_reply, messages))):
            raise ValueError(
                f"{self._subject('reply')} must return None, a string, or messages that each have a 'role' other "
                f"than the assistant's and a string as 'content', not {given!r:.80}, on {self._where}"
            )
        return deepcopy([dict(message) for message in messages])

    async def reward(self) -> Any:
        return await self._unless_slow("get_reward")

    async def close(self) -> None:
        try:
            await self._unless_slow("close")
        finally:
            self._caller.release()

    async def _unless_slow(self, name: str) -> Any:
        try:
            return await self._method(name)
        except TooSlow as error:
            warnings.warn(f"{error}, which is tool_timeout, and was not waited for", stacklevel=1)
            return None

    async def _method(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(self.object, name, None)
        return None if method is None else await self._call(name, partial(method, *arguments, **keywords))

    async def _call(self, name: str, function: Callable[[], Any]) -> Any:
        try:
            return await self._caller(self._subject(name), function)
        except Exception as error:
            slow = isinstance(error, TooSlow)
            what = "tool_timeout sets that limit" if slow else f"{self._subject(name)} raised {raised_at(error)}"
            error.add_note(f"{what}\non {self._where}")
            raise

    def _subject(self, method: str) -> str:
        return f"environment {self._environment.name}.{method}"


def _is_reply(message: Any) -> bool:
    match message:
        case {"role": str(role), "content": str()}:
            return role != "assistant"
    return False
