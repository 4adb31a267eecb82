-- The start of every script. ARGV[1] is the key prefix.

local P, SEP, FORMAT, try = ARGV[1], '\31', '1', redis.pcall

local format = try('GET', P .. 'format')
if format and format ~= FORMAT then
  if type(format) == 'table' and not format.err:find('WRONGTYPE') then return format end
  return redis.error_reply('FAILWELL_FORMAT ' .. (type(format) == 'string' and format or '?'))
end

local clock = try('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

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

-- What Redis spends on an entry, roughly.
local function cost(length) return length + (length - length % 8) / 8 + 96 end

local function split(text)
  local parts = {}
  for part in string.gmatch(text or '', '[^\31]+') do parts[#parts + 1] = part end
  return parts
end

local function any_forbidden(ids)
  if call('ZCARD', P .. 'forbidden') == 0 then return false end
  for _, id in ipairs(ids) do
    if call('ZSCORE', P .. 'forbidden', id) then return true end
  end
end

-- The last turn that a tombstone refuses. redis_tombstones.py has the layout.
local function buried(id, name)
  local hash = redis.sha1hex(id .. SEP .. name)
  local shard = call('GET', P .. 'tombstones:' .. tonumber(hash:sub(1, 3), 16) % 1024)
  if not shard then return nil end
  local mark, last = struct.pack('>I4I4', tonumber(hash:sub(4, 11), 16), tonumber(hash:sub(12, 19), 16))
  local at = shard:find(mark, 1, true)
  while at do
    last = math.max(last or 0, (struct.unpack('>I4', shard, at + 8)))
    at = shard:find(mark, at + 16, true)
  end
  return last
end
