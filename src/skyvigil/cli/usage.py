"""`--help`, generated from the comments in `conf/`, so that it imports neither torch nor Hydra."""

from skyvigil import TASKS
from skyvigil.cli.arguments import Command, list_verbs
from skyvigil.engine.settings import read_description, read_documented_keys


def _format_keys(config_name: str) -> list[str]:
    comments_by_setting = {
        f"{key}={default}": comment
        for key, (default, comment) in read_documented_keys(config_name).items()
    }
    width = max(map(len, comments_by_setting))
    return [f"  {setting:<{width}}  {comment}" for setting, comment in comments_by_setting.items()]


def format_usage(command: Command) -> str:
    if command.verb or command.task == "demo":
        config_name = command.config_name
        paths = "" if command.verb in ("", "export") else " [PATH ...]"
        lines = [f"usage: skyvigil {config_name.replace('/', ' ')}{paths} [key=value ...] [-m]", ""]
        return "\n".join(
            [
                *lines,
                read_description(config_name),
                "",
                "keys, with their defaults:",
                *_format_keys(config_name),
            ]
        )
    lines = ["usage: skyvigil TASK VERB [PATH ...] [key=value ...] [-m]", ""]
    lines.append(f"  {'demo':<16}  {read_description('demo')}")
    for task in [command.task] if command.task else TASKS:
        lines += [
            f"  {task + ' ' + verb:<16}  {read_description(f'{task}/{verb}')}"
            for verb in list_verbs(task)
        ]
    lines += ["", "keys of every verb, with their defaults:", *_format_keys("run"), ""]
    lines.append(
        "`skyvigil TASK VERB --help` lists a verb's keys. With -m, key=1,2 runs each value."
    )
    return "\n".join(lines)
