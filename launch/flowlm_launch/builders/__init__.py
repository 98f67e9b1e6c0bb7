"""One builder for each method: the only place that knows a method by name."""

from flowlm_launch.builders.base import Builder
from flowlm_launch.builders.elf import ElfBuilder
from flowlm_launch.builders.langflow import LangFlowBuilder

BUILDERS: dict[str, type[Builder]] = {"elf": ElfBuilder, "langflow": LangFlowBuilder}
