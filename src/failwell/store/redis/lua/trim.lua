-- Drops A.runs, each given as its id and, if it must not have changed, its `book`.

local function number(text) return tonumber((text or ''):match('^%d+$')) or 0 end

local rows, saved, removals = 0, 0, {}

-- Entries leave each index together, at the end.
local function remove(index, member)
  local members = removals[index] or {}
  removals[index], members[#members + 1] = members, member
end

local function share_of(part, tag, id)
  if not call('ZSCORE', P .. 'tag:' .. tag, id) then return 0 end
  local size = number(call('HGET', P .. 'usage', part)) / call('ZCARD', P .. 'tag:' .. tag)
  return math.floor(size)
end

-- A run that was evicted or damaged cannot say where it is indexed, nor how large it was.
local function drop_leftovers(id)
  rows, saved = rows + share_of('rows', 'all', id), saved + share_of('saved', 'saved', id)
  for state in string.gmatch('running succeeded partial stopped cancelled failed', '%a+') do
    remove('tag:state:' .. state, id)
  end
  for _, cause in ipairs(call('HKEYS', P .. 'causes')) do remove('tag:cause:' .. cause, id) end
  for _, counter in ipairs(call('HKEYS', P .. 'counters')) do
    remove('tag:task:' .. counter:gsub('^%a+ ', '', 1), id)
  end
  return call('ZSCORE', P .. 'tag:all', id)
end

local function drop(id, state, tags, size, blob_size)
  local key = P .. 'run:' .. id
  if state then
    rows, saved = rows + number(size), saved + number(blob_size)
    remove('tag:state:' .. state, id)
  end
  for _, name in ipairs(call('HKEYS', key)) do
    local kind = name:sub(1, 2)
    if kind == 'i:' then
      for _, alias in ipairs(split(call('HGET', key, name))) do remove('ids', alias .. SEP .. id) end
    elseif kind == 'u:' then
      remove('tag:task:' .. call('HGET', key, name), id)
    elseif kind == 't:' and state == 'running' then
      local token = token_of(call('HGET', key, name))
      if token and token.boot then call('SREM', P .. 'held:' .. token.boot, id .. SEP .. name:sub(3)) end
    end
  end
  call('UNLINK', key, P .. 'saved:' .. id)
  if not state and drop_leftovers(id) then call('SET', P .. 'scrub', '0', 'NX') end
  for _, tag in ipairs(split(tags)) do remove('tag:' .. tag, id) end
  for _, index in ipairs({'all', 'unsuccessful', 'saved', 'dismissed'}) do remove('tag:' .. index, id) end
  remove('due', id)
end

local dropped = 0
for _, run in ipairs(A.runs) do
  local id, seen = unpack(run)
  local book, state, tags, size, blob_size =
    unpack(call('HMGET', P .. 'run:' .. id, 'book', 'state', 'tags', 'size', 'blob_size'))
  -- Another worker may have been first.
  local listed = not A.tag or call('ZSCORE', P .. 'tag:' .. A.tag, id)
  if listed and (not seen or seen == (book or '')) then
    dropped = dropped + 1
    drop(id, state, tags, size, blob_size)
    if A.tag then remove('tag:' .. A.tag, id) end
  end
end

for index, members in pairs(removals) do
  for first = 1, #members, 1000 do
    call('ZREM', P .. index, unpack(members, first, math.min(first + 999, #members)))
  end
  local cause = index:match('^tag:cause:(.*)')
  if cause and call('ZCARD', P .. index) == 0 then call('HDEL', P .. 'causes', cause) end
end
if rows ~= 0 then call('HINCRBY', P .. 'usage', 'rows', -rows) end
if saved ~= 0 then call('HINCRBY', P .. 'usage', 'saved', -saved) end
return dropped
