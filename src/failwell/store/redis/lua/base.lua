-- The start of every script. KEYS[1] holds the journal's format.

local try = redis.pcall

local format = try('GET', KEYS[1])
if format and format ~= '1' then
  if type(format) == 'table' and not format.err:find('WRONGTYPE') then return format end
  return redis.error_reply('FAILWELL_FORMAT ' .. (type(format) == 'string' and format or '?'))
end

local clock = redis.call('TIME')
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
