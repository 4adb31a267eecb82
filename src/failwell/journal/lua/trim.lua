-- Drops A.run; or the oldest runs of A.tag, or only their blobs.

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
    elseif kind == 't:' and state == 'running' then
      local token = token_of(call('HGET', key, name))
      if token and token.boot then call('SREM', P .. 'held:' .. token.boot, id .. SEP .. name:sub(3)) end
    end
  end
  call('UNLINK', key, P .. 'saved:' .. id)
  if not state and drop_leftovers(id) then call('SET', P .. 'scrub', '0', 'NX') end
  for _, tag in ipairs(split(tags)) do remove('tag:' .. tag, id) end
  for _, index in ipairs({'tag:all', 'tag:unsuccessful', 'tag:saved', 'due'}) do remove(index, id) end
end

local doomed, dropped = {A.run}, 0
if A.tag then
  local key, excess = P .. 'tag:' .. A.tag, 0
  if A.keep ~= cjson.null then excess = call('ZCARD', key) - A.keep end
  if A.age ~= cjson.null then excess = math.max(excess, call('ZCOUNT', key, '-inf', now - A.age)) end
  excess = math.min(excess, A.limit)
  doomed = excess > 0 and call('ZRANGE', key, 0, excess - 1) or {}
end
for _, id in ipairs(doomed) do
  local head = call('HMGET', P .. 'run:' .. id, 'state', 'tags', 'size', 'blob_size')
  -- A run that has been resumed stays.
  if A.run or head[1] ~= 'running' then
    dropped = dropped + 1
    if A.blobs_only and head[1] then
      drop_blobs(id)
    else
      drop(id, unpack(head))
      if A.tag then remove('tag:' .. A.tag, id) end
    end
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
