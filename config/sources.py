"""The places that variables come from. pydantic-settings reads them in their order, and the first that has one wins."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy

from pydantic_settings import EnvSettingsSource

from config.characters import INVISIBLE
from config.envfile import PREFIX, Given
from config.settings import Settings, variable
from config.textfile import unquote


class Source(EnvSettingsSource):
    """Our variables in one place, such as the environment or an env file. An empty one is the same as none."""

    def __init__(self, variables: Mapping[str, Given]) -> None:
        ours = {name: given for name, given in variables.items() if name.upper().startswith(PREFIX)}
        cleaned = {name: given._replace(text=_cleaned(name, given.text)) for name, given in ours.items()}
        self.given = {name: given for name, given in cleaned.items() if given.text}
        super().__init__(Settings)

    @classmethod
    def named(cls, place: str, texts: Mapping[str, str]) -> "Source":
        return cls({name: Given(text, place) for name, text in texts.items()})

    def without(self, names: Collection[str]) -> "Source":
        rest = copy(self)
        rest.given = {name: given for name, given in self.given.items() if name not in names}
        rest.env_vars = rest._load_env_vars()
        return rest

    def _load_env_vars(self) -> Mapping[str, str]:
        return {name.lower(): given.text for name, given in self.given.items() if name.isupper()}


def winning(sources: Sequence[Source]) -> dict[str, Given]:
    """Say for each variable where the settings have it from."""
    return {name: given for source in reversed(sources) for name, given in source.given.items()}


def _cleaned(name: str, text: str) -> str:
    """`docker --env-file` leaves the quotes on a value, a CRLF file the CR, and a web page invisible characters."""
    if name == variable("database_password"):
        return text
    text = text.strip().strip(INVISIBLE).strip()
    if text == "'NULL'" and "_STATUS_" in name:  # these quotes make it a label
        return text
    return unquote(text).strip()
