"""`agentctl token`: who may use the API."""

from typing import Annotated

import libos
from libos.cli.arguments import By, Context, parse_budget, parse_pairs, read_file
from libos.cli.commands import command, group
from libos.cli.output import emit, table, tell
from libos.cli.parameters import argument, flag, option
from libos.cli.rendering import fields, local_time

token = group("token", "Make and revoke tokens for the API of `serve`.")


@command(token)
def create(
    name: Annotated[str, argument("NAME", "Who holds it. It goes on record.")],
    role: Annotated[list[str], option("NAME", "agent, executor, approver, auditor or admin.")],
    tenant: Annotated[str | None, option("NAME", "The only one that it can see.")] = None,
    all_tenants: Annotated[bool, flag("It sees all.")] = False,
    separate_sessions: Annotated[
        bool, flag("Each session is another conversation, with its own labels and past.")
    ] = False,
    expires: Annotated[str, option("TIME", "Such as 12h.")] = "30d",
    allow: Annotated[list[str] | None, option("OP=TARGET", "A grant.")] = None,
    grants: Annotated[str | None, option("FILE", "A YAML list of grants.")] = None,
    budget: Annotated[list[str] | None, option("NAME=N", "Such as calls=500.")] = None,
    policy: Annotated[str | None, option("FILE", "What judges its actions.")] = None,
    context: Context = None,
) -> None:
    """Make a token and print it, this once."""
    from libos.capabilities.durations import parse_duration
    from libos.console import tokens

    specs = _read_grants(grants) if grants else []
    for text in allow or ():
        specs += [{"op": op, "target": to} for op, to in parse_pairs("--allow", [text]).items()]
    with libos.Kernel(policy) as kernel:
        holder, secret = tokens.create(
            kernel,
            name,
            [each.strip().lower() for text in role for each in text.split(",")],
            parse_duration(expires),
            tenant=tenant,
            all_tenants=all_tenants,
            separate_sessions=separate_sessions,
            grants=specs,
            budget=parse_budget(budget),
            context=parse_pairs("--context", context),
        )
    emit(fields(holder) | {"token": secret}, secret)
    tell(f"Token {holder.id} lasts until {local_time(holder.expires)}. It is not shown again.")


def _read_grants(file: str) -> list[dict[str, object]]:
    from libos.documents import Document
    from libos.kernel.lifecycle import check_grants

    document = Document(read_file(file), file)
    if not isinstance(document.data, list):
        raise document.error([((), "must be a list, such as `- {op: tool, target: pay}`")])
    for at, spec in enumerate(document.data):
        try:
            check_grants([spec], at + 1)
        except libos.BadInput as error:
            raise document.error([((at,), str(error))]) from None
    return document.data


@command(token)
def list_() -> None:
    """List tokens, without their secrets."""
    from libos.console import tokens

    with libos.Kernel() as kernel:
        holders = tokens.listed(kernel)
    rows = [("ID", "NAME", "ROLES", "TENANT", "STATE", "EXPIRES")]
    for it in holders:
        tenant = "(all)" if it.all_tenants else it.tenant or ""
        rows.append((it.id, it.name, ",".join(it.roles), tenant, it.state, local_time(it.expires)))
    emit(holders, table(rows))


@command(token)
def revoke(
    id: Annotated[str, argument("ID", "Its id, or a name that only it has.")],
    by: By = None,
) -> None:
    """End a token, with its sessions and their permits."""
    from libos.console import tokens
    from libos.kernel.index import only

    with libos.Kernel() as kernel:
        left = [it for it in tokens.listed(kernel) if it.state != "revoked"]
        found = [it.id for it in left if id in (it.id, it.name)]
        pid = only(found, id, "unrevoked token", "agentctl token list")
        kernel.kill(pid, by)
    emit({"id": pid}, f"Revoked token {pid}.")
