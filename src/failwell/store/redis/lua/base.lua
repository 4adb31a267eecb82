-- The start of every script. KEYS[1] holds the journal's format, and ARGV[1] is the request as
-- JSON. A request names a key by its place in KEYS, and a binary value by its place in ARGV.

local try = redis.pcall

local format = try('GET', KEYS[1])
if format and format ~= '1' then
  if type(format) == 'table' and not format.err:find('WRONGTYPE') then return format end
  return redis.error_reply('FAILWELL_FORMAT ' .. (type(format) == 'string' and format or '?'))
end

local request = cjson.decode(ARGV[1])
local clock = try('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local NOW = ('%d'):format(now)

-- Deletes what Redis cannot work on, so that one damaged key stops nothing else.
local function call(command, key, ...)
  local reply = try(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if reply.err:find('WRONGTYPE') then
    try('DEL', key)
  elseif command == 'HINCRBY' and reply.err:find('not an integer') then
    try('HDEL', key, (...))
  end
  return redis.call(command, key, ...)
end

-- A command is [name, key, arguments...], where [n] stands for n milliseconds from now and
-- {at: n} for ARGV[n]. Or it is {expected: [[reply, command]...], commands: [...]}.
local function run(command)
  if command.expected then
    for _, guard in ipairs(command.expected) do
      if tostring(run(guard[2]) or '') ~= guard[1] then return false end
    end
    for _, inner in ipairs(command.commands) do run(inner) end
    return 1
  end
  for i = 3, #command do
    local part = command[i]
    if type(part) == 'table' then
      command[i] = part.at and ARGV[part.at] or part[1] == 0 and NOW or ('%d'):format(now + part[1])
    end
  end
  return call(command[1], KEYS[command[2]], unpack(command, 3))
end

local function run_all(commands)
  for i = 1, #commands do commands[i] = run(commands[i]) end
  return commands
end
