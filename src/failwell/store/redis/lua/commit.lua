-- Makes an edit of one run if what it was decided on still holds, and counts the bytes.
-- Otherwise it changes nothing, and returns what it found. transaction.py builds the request.

local SEP, NONE = '\31', {}

-- Reading. `names` lists every entry that the request compares or writes.

local names, stored = request.names, {}
for first = 1, #names, 1000 do
  local values = call('HMGET', RUN, unpack(names, first, math.min(first + 999, #names)))
  for i = 1, #values do stored[names[first + i - 1]] = values[i] end
end

local open, version, finish_by, cancelled, grown, saved_grown = (stored.book or ''):match(READ_BOOK)
if not open then open, version, finish_by, cancelled, grown, saved_grown = 0, 0, 0, 0, 0, 0 end

-- Comparing. Each check is [what is expected, how to find it out...].

local holds, found = not request.read_only, {stored = stored}
local function check(name, expected, value)
  found[name], holds = value, holds and value == expected
end

for name, expected in pairs(request.expected) do
  holds = holds and (stored[name] == expected or not stored[name] and name == request.or_absent)
end
for name, one in pairs(not stored[request.tombstones_unless] and request.tombstones or NONE) do
  check('~' .. name, one[1], tombstone(KEYS[one[2]], ARGV[one[3]]))
end
if request.forbidden then
  local key, any = KEYS[request.forbidden[2]], false
  for _, id in ipairs(call('ZCARD', key) > 0 and request.forbidden[3] or NONE) do
    any = any or call('ZSCORE', key, id) ~= false
  end
  check('forbidden', request.forbidden[1], any)
end
if request.full then check('full', request.full[1], over('room')) end
if request.version then check('version', request.version, tonumber(version)) end

open = open + (request.opened or 0)
for _, name in ipairs(request.open_if_absent or NONE) do
  if not stored[name] then open = open + 1 end
end
local progress = request.progress or NONE
if open == 0 and request.at_zero then
  progress = request.at_zero
  check('run', progress.expected, finish_by .. ' ' .. cancelled .. (stored.tags or ''))
end
if not holds then return {cjson.encode(found)} end

-- Writing. Deletions come first, since a full Redis lets a script go on once it has begun.

local result, moved = request.result, request.memos and not run(request.memos)
if moved or result and not store_result(KEYS[result[1]], ARGV[result[2]], unpack(result, 3)) then
  return false
end

local writes = {}
local function put(name, value)
  local old = stored[name]
  grown = grown + (value and cost(#value) or 0) - (old and cost(#old) or 0)
  if value then
    writes[#writes + 1] = name
    writes[#writes + 1] = value
  elseif old then
    call('HDEL', RUN, name)
  end
  stored[name] = value
end

for name, value in pairs(request.put) do put(name, value) end
for _, name in ipairs(not progress.drop_blobs and request.dropped_blobs or NONE) do
  saved_grown = saved_grown + set_blob(name)
end
local replies = run_all(request.commands)
for name, at in pairs(request.blobs or NONE) do
  saved_grown = saved_grown + set_blob(name, ARGV[at])
end

-- A group is [name, value, more bytes, name, value, blob, at], written only if its first is absent.
local fits = request.grouped_bytes and not over('room', request.grouped_bytes)
for _, group in ipairs(request.groups) do
  if not stored[group[1]] then
    put(group[1], group[2])
    grown = grown + group[3]
    if group[4] then put(group[4], group[5]) end
    if group[6] and fits then saved_grown = saved_grown + set_blob(group[6], ARGV[group[7]]) end
  end
end
for _, tag in ipairs(request.tags or NONE) do
  if not ((stored.tags or '') .. SEP):find(SEP .. tag[1] .. SEP, 1, true) then
    put('tags', (stored.tags or '') .. SEP .. tag[1])
    grown = grown + 150
    call('ZADD', KEYS[tag[2]], NOW, request.id)
  end
end
if not stored.state then
  if not format then call('SET', KEYS[1], '1') end
  put('created', NOW)
  grown = grown + 1100
end

if progress.state then put('state', progress.state) end
if progress.drop_blobs then
  call('UNLINK', SAVED)
  saved_grown = -number(stored.blob_size)
end
run_all(progress.commands or NONE)

count('size', 'rows', grown + (request.grown or 0))
count('blob_size', 'saved', saved_grown + 0)
if not request.passive then
  version = version + 1
  put('updated', NOW)
end
finish_by = progress.finish_by or math.max(finish_by, request.finish_by_at_least or 0)
local book = BOOK:format(open, version, finish_by, request.cancelled or cancelled, 0, 0)
put('book', book)
for first = 1, #writes, 1000 do
  call('HSET', RUN, unpack(writes, first, math.min(first + 999, #writes)))
end

local after = book .. '\n' .. stored.state .. '\n' .. (stored.tags or '')
return request.with_replies and {after, replies, over('limit')} or after
