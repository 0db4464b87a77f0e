"""Connecting to Temporal.

The address, namespace, TLS options and API key come from its SDK's configuration.
"""

import asyncio

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError

from watchbill.errors import RequestError, UnavailableError

_CONNECT_TIMEOUT_SECONDS = 10.0


async def connect_to_temporal(address: str | None = None) -> Client:
    try:
        settings = ClientConfig.load_client_connect_config()
    except (RuntimeError, ValueError, OSError) as error:
        raise RequestError("BAD_TEMPORAL_SETTINGS", f"{error}; correct TEMPORAL_* or the profile") from None
    if address:
        settings["target_host"] = address
    if not settings.get("target_host"):
        raise RequestError(
            "NO_TEMPORAL",
            "no Temporal server is configured; set TEMPORAL_ADDRESS=HOST:PORT, then start the worker "
            "or run `watchbill engine restart`",
        )
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            client = await Client.connect(**settings, data_converter=pydantic_data_converter)
            await client.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=client.namespace)
            )
    except (RuntimeError, ValueError, OSError, RPCError) as error:
        raise UnavailableError(
            "TEMPORAL_DOWN",
            f"Temporal at {settings['target_host']} cannot be used ({str(error) or 'no response'}); "
            "start it, or correct TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE, TEMPORAL_API_KEY or TEMPORAL_TLS_*",
        ) from None
    return client
