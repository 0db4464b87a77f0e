// A dsh plugin for what a patch cannot configure. It is loaded for one turn, with settings from config.py.

import { lstatSync, realpathSync } from "node:fs";
import { basename, dirname, join, resolve, sep } from "node:path";

export const name = "watchbill";
export const inject = ["tools", "systemPrompt", "llm"];

// Each file tool: the argument that holds its path, and the config key of its allowed directories.
const FILE_TOOLS = new Map([
  ["read", ["file_path", "readable"]],
  ["read_image", ["file_path", "readable"]],
  ["glob", ["path", "readable"]],
  ["grep", ["path", "readable"]],
  ["write", ["file_path", "writable"]],
  ["edit", ["file_path", "writable"]],
]);

export function apply(ctx, config) {
  ctx.systemPrompt.variable("watchbill_persona", () => config.persona);
  ctx.tools.guard((call) => getDenialReason(call, config));
  ctx.on("agent/request", async ({ step }, next) => {
    if (step === 1) requireEngineTools(ctx, config);
    return applyModelSettings(await next(), ctx, config);
  });
  ctx.provide("watchbill", true);
}

// dsh ignores an MCP server that fails to connect. parser.py matches this error message.
function requireEngineTools(ctx, { requiredPrefix }) {
  if (requiredPrefix && !ctx.tools.schemas().some((tool) => tool.name.startsWith(requiredPrefix))) {
    throw new Error("it could not connect to Watchbill's tools");
  }
}

// Unset fields keep the user's defaults. `provider` is ignored if dsh lacks it: it may name a backend.
function applyModelSettings(call, ctx, { provider, model, effort }) {
  const isKnownProvider = ctx.llm.listProviders().some(({ id }) => id === provider);
  return {
    ...call,
    ...(isKnownProvider && { provider }),
    ...(model && { model }),
    ...(effort && { reasoningEffort: effort }),
  };
}

function getDenialReason(call, config) {
  if (config.prefixes.some((prefix) => call.name.startsWith(prefix))) return undefined;
  if (!config.tools.includes(call.name)) return `this agent may not use ${call.name}`;
  if (!FILE_TOOLS.has(call.name)) return undefined;
  const [argument, accessKey] = FILE_TOOLS.get(call.name);
  const path = resolveRealPath(String(call.arguments?.[argument] ?? "."), config.workingDirectory);
  const isProtected = path && accessKey === "writable" && isWithin(path, config.protected);
  if (path && isWithin(path, config[accessKey]) && !isProtected) {
    return undefined;
  }
  return `${call.name} takes only paths without "..", in: ${config[accessKey].join(", ")}`;
}

// Return the real path of `path`, or null if dsh might resolve it differently or it is a dangling symlink.
function resolveRealPath(path, workspace) {
  if (path.startsWith("~") || path.split(sep).includes("..")) return null;
  const absolute = resolve(workspace, path);
  try {
    if (lstatSync(absolute, { throwIfNoEntry: false })) return realpathSync(absolute);
  } catch {
    return null;
  }
  const parent = resolveRealPath(dirname(absolute), workspace);
  return parent && join(parent, basename(absolute));
}

function isWithin(path, directories) {
  return directories.some((directory) => path === directory || path.startsWith(directory + sep));
}
