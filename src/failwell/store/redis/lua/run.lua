-- Shared by the scripts that edit one run.

local RUN, SAVED, USAGE = KEYS[2], KEYS[3], KEYS[4]
-- A run's `book` ends with the bytes of entries, and of blobs, that `usage` has yet to hear of.
local READ_BOOK, BOOK = '^(-?%d+) (%d+) (%d+) (%d) (-?%d+) (-?%d+)$', '%d %d %d %d %d %d'

-- What Redis spends on an entry, roughly.
local function cost(length) return length > 0 and length + (length - length % 8) / 8 + 96 or 0 end

local function number(text) return text and tonumber(text:match('^-?%d+$')) or 0 end

local function over(bound, more)
  local v = call('HMGET', USAGE, 'rows', 'saved', bound)
  return number(v[1]) + number(v[2]) + (more or 0) > (tonumber(v[3]) or math.huge)
end

-- tombstones.py has the layout.
local function tombstone(key, mark)
  local shard, last = call('GET', key) or '', false
  local at = shard:find(mark, 1, true)
  while at do
    last = math.max(last or 0, (struct.unpack('>I4', shard, at + 8)))
    at = shard:find(mark, at + 16, true)
  end
  return last
end

-- Celery's result of a step. False if there is one already.
local function store_result(key, value, ...)
  return redis.call('SET', key, value, 'NX', ...) and redis.call('PUBLISH', key, value)
end

-- With no value it deletes. Returns the bytes that it adds.
local function set_blob(name, value)
  local size = call('HSTRLEN', SAVED, name)
  if value then call('HSET', SAVED, name, value) elseif size > 0 then call('HDEL', SAVED, name) end
  return cost(#(value or '')) - cost(size)
end

-- Returns the bytes that are left to count.
local function count(field, part, bytes)
  if bytes == 0 then return 0 end
  local change = ('%d'):format(bytes)
  call('HINCRBY', RUN, field, change)
  call('HINCRBY', USAGE, part, change)
  return 0
end
